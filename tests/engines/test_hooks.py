import subprocess
import sys

import pytest

from jsampler.engines.hooks import Engine

ENGINE = Engine("pytest", tested="0.0")


def test_a_hook_that_is_there_passes_and_one_that_moved_is_named():
    ENGINE.require("pytest:importorskip")
    ENGINE.require("shlex:quote", "s")
    versions = rf"tested with pytest 0\.0, and cannot hook into {pytest.__version__}: "
    with pytest.raises(RuntimeError, match=versions + "pytest:draw is missing"):
        ENGINE.require("pytest:draw")
    with pytest.raises(RuntimeError, match=versions + r"shlex:quote takes \(s\), not \(s safe\)"):
        ENGINE.require("shlex:quote", "s safe")
    with pytest.raises(RuntimeError, match=versions + ".*no attribute 'slots'"):
        ENGINE.require_attributes(ENGINE, "name tested.slots")


def test_a_newer_engine_is_refused_unless_the_user_opts_in(monkeypatch):
    monkeypatch.delenv("JSAMPLER_ALLOW_UNTESTED", raising=False)
    Engine("pytest", tested=pytest.__version__).refuse_newer()
    Engine("pytest", tested="999.0").refuse_newer()
    with pytest.raises(RuntimeError, match=rf"up to 0\.0, and {pytest.__version__} .*JSAMPLER_ALLOW_UNTESTED=1"):
        ENGINE.refuse_newer()
    monkeypatch.setenv("JSAMPLER_ALLOW_UNTESTED", "1")
    ENGINE.refuse_newer()


def test_a_missing_engine_is_an_import_error():
    with pytest.raises(ImportError, match="no-such-engine"):
        Engine("no-such-engine", tested="1").require("no_such_engine:hook")


def test_importing_the_package_loads_no_engine():
    program = "import sys, jsampler.engines.sglang; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout.split()
    assert "jsampler.engines" in loaded
    assert not {"vllm", "sglang", "transformers", "qwen_tts", "gemma", "tunix", "torch"} & set(loaded)
