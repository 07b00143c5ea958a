"""`python -m jsampler`."""

import pickle
import re
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from jsampler.__main__ import main
from jsampler._cli.logit_files import read_logits
from tests.cases import thorough

ROWS = np.array([[0, 9, 1], [8, 0, 1]])


def test_the_bundled_rows(capsys):
    assert main(["--draws", "100"]) == 0
    out = capsys.readouterr().out
    assert "SmolLM2-135M-Instruct" in out and re.search(r"implementation: (xla|pallas) \(.+\)", out)
    assert ("they agree" in out) == ("implementation: pallas" in out)
    pairs = np.array(re.findall(r" (\d\.\d{4}) +(\d\.\d{4})\n", out), float)
    assert len(pairs) > 20 and np.abs(pairs[:, 0] - pairs[:, 1]).max() < 0.2


@pytest.mark.parametrize(
    "array",
    [ROWS.astype("f4"), ROWS.astype(">f8"), *thorough(np.asfortranarray(ROWS, "f2"), ROWS.astype(jnp.bfloat16))],
)
def test_a_users_file(tmp_path, capsys, array):
    np.save(tmp_path / "x.npy", array)
    assert main([str(tmp_path / "x.npy"), "--temperature", "0"]) == 0
    assert "tokens:         [1, 0]" in capsys.readouterr().out


def save(path, **arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".safetensors":
        pytest.importorskip("safetensors.numpy").save_file(arrays, path)
    else:
        torch = pytest.importorskip("torch")
        tensors = {name: torch.tensor(x.tolist(), dtype=getattr(torch, x.dtype.name)) for name, x in arrays.items()}
        torch.save({name: x.requires_grad_(x.is_floating_point()) for name, x in tensors.items()}, path)
    return str(path)


SUFFIXES = [".npz", ".pt", ".safetensors"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_one_float_array_of_each_format_is_read(tmp_path, suffix, dtype):
    logits = read_logits(save(tmp_path / f"x{suffix}", logits=ROWS[None].astype(dtype), input_ids=ROWS[:1]))
    assert logits.dtype == dtype and logits.tolist() == ROWS.tolist()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_one_of_several_arrays_must_be_named(tmp_path, capsys, suffix):
    path = save(tmp_path / f"x{suffix}", draft=ROWS[::-1].astype("f4"), target=ROWS.astype("f4"))
    assert main([path]) == main([path, "--array", "logits"]) == 2
    several, missing = capsys.readouterr().err.splitlines()
    assert "--array: draft float32[2, 3], target float32[2, 3]" in several and "no array called 'logits'" in missing
    assert main([path, "--array", "target", "--temperature", "0"]) == 0
    assert "tokens:         [1, 0]" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_damaged_file_of_each_format_gets_one_line(tmp_path, capsys, suffix):
    save(path := tmp_path / f"x{suffix}", logits=ROWS.astype("f4"))
    for content in (path.read_bytes()[:-30], b"", b"1,2,3"):
        path.write_bytes(content)
        assert main([str(path)]) == 2
        assert re.fullmatch(r"error: cannot read .*: \S.*\n", capsys.readouterr().err)


def test_a_pt_file_holds_a_bare_tensor_but_runs_no_code(tmp_path):
    torch, path = pytest.importorskip("torch"), tmp_path / "x.pt"
    torch.save(torch.tensor(ROWS.T, dtype=torch.bfloat16).T, path)
    assert read_logits(str(path)).tolist() == ROWS.tolist()

    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save(Touches(), path)
    with pytest.raises(ValueError, match="not a file of tensors alone"):
        read_logits(str(path))
    assert not (tmp_path / "touched").exists()


def test_a_missing_library_is_named():
    with mock.patch.dict(sys.modules, {"safetensors.numpy": None}), pytest.raises(ValueError, match="package safet"):
        read_logits("x.safetensors")


def test_a_planted_difference_in_the_kernels_is_reported(tmp_path, capsys):
    """XLA stands in for kernels that get the token of position 7 wrong."""
    sample = jsampler.sample

    def planted(*arguments, implementation, position=0, **options):
        result = sample(*arguments, implementation="xla", position=position, **options)
        is_wrong = (implementation == "pallas") & (position == 7)
        return result._replace(tokens=np.where(is_wrong, 2, result.tokens))

    np.save(tmp_path / "x.npy", ROWS.astype("f4"))
    with mock.patch.object(jsampler, "sample", planted):
        assert main([str(tmp_path / "x.npy"), "--temperature", "0", "--implementation", "pallas"]) == 1
    assert "kernels against XLA: 2 draws DIFFER" in capsys.readouterr().out


@pytest.mark.thorough
def test_a_planted_difference_in_a_route_is_reported(capsys):
    pytest.importorskip("torch")
    import jsampler.torch as jt

    sample = jt.sample

    def planted(*arguments, **options):
        result = sample(*arguments, **options)
        return result._replace(tokens=result.tokens ^ 1)

    with mock.patch.object(jt, "sample", planted):
        assert main(["--draws", "1"]) == 1
    assert re.search(r"PyTorch, DLPack on \w+: +DIFFERS in sample, one row", capsys.readouterr().out)


def test_bad_rows_are_reported(tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.array([[0, np.inf, 1], [-np.inf] * 3], np.float32))
    assert main([str(tmp_path / "x.npy")]) == 0
    assert "row 0 is NON_FINITE\nstatus:         row 1 is EMPTY" in capsys.readouterr().out


BAD_FILES = {
    "No such file": lambda path: None,
    "Is a directory": lambda path: path.mkdir(),
    "but a pickle": lambda path: path.write_bytes(pickle.dumps(ROWS)),
    "pickled objects": lambda path: np.save(path, np.array([{}], object)),
    "not a .npy file": lambda path: path.write_text("1,2,3"),
    "cannot read": lambda path: (np.save(path, ROWS * 1.0), path.write_bytes(path.read_bytes()[:-9])),
    "must hold floats": lambda path: np.save(path, ROWS),
    r"has \[2, 2, 3\]": lambda path: np.save(path, np.stack([ROWS, ROWS]) * 1.0),
    r"has \[0, 3\]": lambda path: np.save(path, ROWS[:0] * 1.0),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_line(tmp_path, capsys, message):
    BAD_FILES[message](tmp_path / "x.npy")
    assert main([str(tmp_path / "x.npy")]) == 2
    assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)


def test_a_bad_flag_gets_one_line(capsys):
    assert main(["--top-p", "2"]) == 2
    assert capsys.readouterr().err == "error: top_p must be in [0, 1], got 2.0\n"
