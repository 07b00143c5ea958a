"""Reads logits from files: a user's, or the `.npz` of `python -m benchmarks make_logits`."""

from __future__ import annotations

import importlib.resources
import os
import pathlib
import pickle
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_LISTED = 8  # How many of a file's arrays a message names.


class ModelLogits(NamedTuple):
    logits: np.ndarray
    prompts: list[str]
    model: str


def model_logits(file: Any = None) -> ModelLogits:
    """The rows in `file`, or the bundled ones."""
    with open(file, "rb") if file else (importlib.resources.files("jsampler") / "data/logits.npz").open("rb") as stream:
        archive = np.load(stream)
        return ModelLogits(
            archive["bfloat16_bits"].view(jnp.bfloat16), archive["prompts"].tolist(), str(archive["model"])
        )


def _from_npy(path: pathlib.Path) -> dict[str, np.ndarray]:
    with path.open("rb") as stream:
        start = stream.read(6)
        if start != b"\x93NUMPY":
            kind = "a pickle" if start[:1] == b"\x80" else "an archive" if start[:2] == b"PK" else "something else"
            raise ValueError(f"it is not a .npy file but {kind}; the suffix must be one of {', '.join(_LOADERS)}")
        stream.seek(0)
        return {"": np.lib.format.read_array(stream, allow_pickle=False)}


def _from_npz(path: pathlib.Path) -> dict[str, np.ndarray]:
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        return {name: x for name, x in archive.items() if isinstance(x, np.ndarray)}


def _from_torch(path: pathlib.Path) -> dict[str, np.ndarray]:
    """A tensor, or those in nested dicts, lists and tuples."""
    import torch

    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:  # PyTorch's own message advises to turn the safety off.
        raise ValueError("it is not a file of tensors alone; save the logits with torch.save(logits, path)") from None
    arrays = {}
    for keys, x in jax.tree.leaves_with_path(saved):
        if isinstance(x, torch.Tensor):
            is_bfloat16 = x.dtype == torch.bfloat16  # Which NumPy itself lacks.
            array = x.view(torch.int16).numpy().view(jnp.bfloat16) if is_bfloat16 else x.numpy(force=True)
            arrays[jax.tree_util.keystr(keys, simple=True, separator=".")] = array
    return arrays


def _from_safetensors(path: pathlib.Path) -> dict[str, np.ndarray]:
    import safetensors.numpy

    return safetensors.numpy.load_file(path)


_LOADERS = {
    ".npy": _from_npy,
    ".npz": _from_npz,
    ".pt": _from_torch,
    ".pth": _from_torch,
    ".safetensors": _from_safetensors,
}


def _arrays_in(path: str) -> dict[str, np.ndarray]:
    file = pathlib.Path(os.path.expanduser(path))
    try:
        return _LOADERS.get(file.suffix.lower(), _from_npy)(file)
    except ModuleNotFoundError as error:
        reason = f"that needs the package {str(error.name).partition('.')[0]}, which is not installed"
    except OSError as error:
        reason = error.strerror or str(error)
    except Exception as error:  # Each library's parser raises many kinds.
        is_pickled = "allow_pickle" in str(error)
        reason = "it holds pickled objects, not numbers" if is_pickled else str(error) or "it is empty or cut short"
    raise ValueError(f"cannot read {path}: {' '.join(reason.split())}")


def _is_bfloat16(x: np.ndarray) -> bool:
    return x.dtype in (jnp.bfloat16, np.dtype("V2"))  # The second is what NumPy saves it as.


def _listed(arrays: dict[str, np.ndarray]) -> str:
    entries = [f"{name} {x.dtype}{list(x.shape)}".strip() for name, x in arrays.items()]
    return ", ".join(entries[:_LISTED] + ["..."] * (len(entries) > _LISTED)) or "no array"


def read_logits(path: str, name: str | None = None) -> np.ndarray:
    """The file's one float array, or the one called `name`, as `[B, V]`. Each failure is a one-line `ValueError`."""
    arrays = _arrays_in(path)
    if name is not None:
        if name not in arrays:
            raise ValueError(f"{path} has no array called {name!r}, but holds {_listed(arrays)}")
        arrays = {name: arrays[name]}
    floats = {name: x for name, x in arrays.items() if x.dtype.kind == "f" or _is_bfloat16(x)}
    if not floats:
        raise ValueError(f"{path} must hold floats, but holds {_listed(arrays)}")
    if len(floats) > 1:
        raise ValueError(f"{path} holds several float arrays, so name one with --array: {_listed(floats)}")
    (logits,) = floats.values()
    if logits.ndim == 0 or logits.size == 0 or sum(size > 1 for size in logits.shape[:-1]) > 1:
        raise ValueError(f"{path} must have shape [V], [B, V] or [1, T, V], but has {list(logits.shape)}")
    rows = logits.reshape(-1, logits.shape[-1])
    if _is_bfloat16(rows):
        return rows.view(jnp.bfloat16)
    with np.errstate(over="ignore"):  # A ban at float64's lowest value becomes -inf.
        return rows.astype(np.float16 if rows.itemsize == 2 else np.float32)
