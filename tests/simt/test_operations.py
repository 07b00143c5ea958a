"""Each operation of the per-thread language gives NumPy's result, on each of the three back ends."""

import contextlib
import inspect
from unittest import mock

import jax
import numpy as np
import pytest

from pallas_kernels.block.card import named_card
from pallas_kernels.simt import cuda_source, interpreter, mosaic, ptx
from pallas_kernels.simt import language as sl
from pallas_kernels.simt.machine import Machine
from tests.kernels import nvrtc_launch
from tests.simt.every_operation import EXACT, INPUT, N, kernel

pytestmark = pytest.mark.kernels

SCOPES = "block", "cluster"


def disagreements(scope, run):
    """For each case that `run(kernel)` gets wrong: the first such thread, its value, and the expected one."""
    expectations, found = {}, {}
    (output,) = run(kernel(scope, expectations))
    assert len(expectations) >= {"block": 236, "cluster": 4}[scope]
    for words, (name, (dtype, expected, tolerance)) in zip(np.asarray(output), expectations.items(), strict=False):
        actual = words.view(dtype)[:N]
        if tolerance == EXACT:
            agrees = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        else:
            agrees = np.isclose(actual, expected, *tolerance, equal_nan=True)
        if not agrees.all():
            thread = np.argmin(agrees)
            found[name] = thread, actual[thread], expected[thread]
    return found


def interpreted(kernel):
    return interpreter.interpret(kernel, [INPUT])


@pytest.mark.parametrize("scope", SCOPES)
def test_the_interpreter(scope):
    assert disagreements(scope, interpreted) == {}


def test_a_planted_difference_is_found(monkeypatch):
    monkeypatch.setitem(interpreter._ELEMENTWISE, "fma", lambda a, b, c: a * b + c)
    monkeypatch.setitem(interpreter._ELEMENTWISE, "exp2", lambda x: np.exp2(x) * (1 + 2.0**-19))
    assert set(disagreements("block", interpreted)) == {"fma", "fast exp2"}


@pytest.fixture
def capability(gpu, scope):
    real = tuple(map(int, jax.devices("cuda")[0].compute_capability.split(".")))
    if scope == "cluster" and (named_card.value.capability if named_card.value else real) < (9, 0):
        pytest.skip("the card has no clusters")
    return real


def through(launch):
    return lambda kernel: jax.jit(lambda words: launch(kernel, [words]))(INPUT)


@pytest.mark.parametrize("scope", SCOPES)
def test_mosaic(capability, with_mosaic, scope):
    assert disagreements(scope, through(mosaic.launch)) == {}


@pytest.mark.parametrize("scope", SCOPES)
def test_nvrtc(capability, scope):
    pytest.importorskip("cuda.bindings")
    assert disagreements(scope, through(nvrtc_launch.launcher(capability))) == {}


def public_functions(owner):
    return [name for name, _ in inspect.getmembers(owner, inspect.isfunction) if not name.startswith("_")]


def test_no_operation_is_left_out():
    """Of the language's functions, a machine's methods, and the tables of each back end."""
    with contextlib.ExitStack() as stack:

        def spy(owner, name):
            return stack.enter_context(mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)))

        spies = {f"sl.{name}": spy(sl, name) for name in public_functions(sl)}
        spies |= {name: spy(interpreter._Lockstep, name) for name in public_functions(Machine)}
        for scope in SCOPES:
            interpreted(kernel(scope, {}))
    assert [name for name, spy in spies.items() if not spy.called] == []

    tables = [interpreter._ELEMENTWISE, interpreter._ACROSS_WARP, ptx._FLOAT32, ptx.VOLATILE]
    tables += [mosaic._BY_KIND, mosaic._FOR_ANY_KIND, mosaic._COMPARISONS]
    tables += [cuda_source._OPERATORS, cuda_source._SIGNED_OPERATORS, cuda_source._FUNCTIONS, cuda_source._BIT_COUNTS]
    applied = {call.args[1] for call in spies["apply"].call_args_list}
    assert applied == {"bitcast", "sync_count"}.union(*tables)
