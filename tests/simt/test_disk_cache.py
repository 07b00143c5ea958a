"""The cache of compiled kernels, under the conditions of a shared machine."""

import concurrent.futures
import functools
import multiprocessing
import types
from unittest import mock

import jax
import numpy as np
import pytest

import jsampler
from pallas_kernels import launches
from pallas_kernels.simt import cuda_source, disk_cache, nvrtc

IMAGE = bytes(range(256)) * 4096


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JSAMPLER_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def never():
    pytest.fail("it was built again")


def test_each_key_is_built_once():
    assert [disk_cache.cached(key, key.encode) for key in "ab"] == [b"a", b"b"]
    assert [disk_cache.cached(key, never) for key in "ab"] == [b"a", b"b"]


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:10], lambda x: x[:-1], lambda x: x[:-1] + b"!"])
def test_a_damaged_file_is_built_again_and_replaced(folder, damage):
    disk_cache.cached("key", lambda: IMAGE)
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert disk_cache.cached("key", lambda: IMAGE) == disk_cache.cached("key", never) == IMAGE


def test_a_folder_that_cannot_be_written_warns_once(folder):
    folder.touch()  # Unlike a mode, a file in the way stops the superuser too.
    with pytest.warns(UserWarning, match="Set JSAMPLER_CACHE_DIR") as caught:
        assert [disk_cache.cached(key, key.encode) for key in "ab"] == [b"a", b"b"]
    assert len(caught) == 1


def test_a_user_with_no_home_folder_gets_a_warning_and_the_kernel(monkeypatch):
    for name in ("JSAMPLER_CACHE_DIR", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    with pytest.warns(UserWarning, match="no home folder.*Set JSAMPLER_CACHE_DIR"):
        assert disk_cache.cached("a", lambda: b"a") == b"a"


@pytest.fixture
def no_compiler(monkeypatch):
    """A kernel's image is its source."""
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    monkeypatch.setattr(nvrtc, "compile_source", lambda source, _: nvrtc.Compiled(source.encode(), ""))
    monkeypatch.setattr(nvrtc, "compiled_here", [])


def test_a_recipe_finds_a_kernel_without_writing_its_source(no_compiler, monkeypatch):
    monkeypatch.setattr(cuda_source, "source", lambda kernel: kernel.name)
    first, second = (types.SimpleNamespace(name=name) for name in "ab")
    asked = [(first, "1"), (first, "2"), (second, "3")]
    assert [nvrtc.images([kernel], "sm_90a", recipe) for kernel, recipe in asked] == [[b"a"], [b"a"], [b"b"]]
    assert nvrtc.compiled_here == ["a", "b"]
    monkeypatch.setattr(cuda_source, "source", lambda _: "edited")
    assert nvrtc.images([first], "sm_90a", "1") == [b"a"]
    monkeypatch.setattr(nvrtc, "_package_digest", lambda: "another version")
    assert nvrtc.images([first], "sm_90a", "1") == [b"edited"]


def test_a_call_is_built_and_checked_when_another_process_has_cached_all_but_its_last_kernel(no_compiler):
    """The last kernel does not read Q."""
    verify = functools.partial(jsampler.rejection_sample, method="block", implementation="interpret")
    logits, drafts = np.zeros((1, 2, 77), np.float32), np.zeros((1, 1), np.int32)
    with mock.patch.object(launches, "plan", wraps=launches.plan) as spy:
        jax.eval_shape(verify, jsampler.seed_keys(0), logits, drafts, logits[:, :1])
    planner, operands, options, card = spy.call_args.args

    def build(operands, recipe):
        nvrtc.images(launches.plan(planner, operands, options, card)[:-1], "sm_90a", recipe)
        return nvrtc.images(launches.plan(planner, operands, options, card), "sm_90a", recipe)

    sources = [cuda_source.source(kernel).encode() for kernel in launches.plan(planner, operands, options, card)]
    assert len(sources) > 1 and build(operands, "as called") == sources
    with pytest.raises(NotImplementedError, match=r"did not read scored$"):
        build(operands.replace(scored=operands.num_drafts), "with an operand too many")


def fill(barrier):
    barrier.wait()
    return all(disk_cache.cached(str(key), lambda: IMAGE) == IMAGE for key in range(50))


@pytest.mark.thorough
def test_processes_write_at_once(folder):
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, concurrent.futures.ProcessPoolExecutor(3, spawn) as pool:
        assert all(pool.map(fill, [manager.Barrier(3)] * 3))
    assert len([*folder.iterdir()]) == 50 and disk_cache.cached("49", never) == IMAGE
