"""Where the DLPack route cannot reach JAX, it says so."""

import os
import subprocess
import sys
import types

import jax
import pytest

torch = pytest.importorskip("torch")
dlpack = pytest.importorskip("jsampler.torch._runtime.dlpack")

FORKS = """
import os, signal, sys, jax, torch, jsampler.torch as jt

def in_a_child():
    if os.fork() == 0:
        signal.alarm(120)
        try:
            print(jt.sample(None, 100 * torch.eye(2)).tokens.tolist(), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

in_a_child()
jax.numpy.ones(2).block_until_ready()
in_a_child()
jt.sample(None, torch.eye(2))
jax.clear_caches()
in_a_child()
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_forked_child_draws_or_raises():
    env = {**os.environ, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", FORKS], env=env, capture_output=True, text=True, check=True)
    before_jax, *after_jax = done.stdout.splitlines()
    assert before_jax == "[0, 1]"
    assert ['"spawn"' in line for line in after_jax] == [True, True]


@pytest.mark.parametrize(("hip", "backend", "advice"), [(None, "cuda", "cuda12"), ("6.4", "rocm", "ROCm")])
def test_jax_is_asked_for_the_back_end_that_pytorch_was_built_for(monkeypatch, hip, backend, advice):
    card = types.SimpleNamespace(local_hardware_id=0)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(jax, "local_devices", lambda **asked: [card] * (asked == {"backend": backend}))
    assert dlpack.jax_device.__wrapped__(torch.device("cuda:0")) is card
    with pytest.raises(RuntimeError, match=advice):
        dlpack.jax_device.__wrapped__(torch.device("cuda:1"))
