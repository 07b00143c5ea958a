"""Compiled kernels on disk, which any number of processes can share."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pathlib
import uuid
import warnings
from collections.abc import Callable

import platformdirs

_DIGEST_SIZE = hashlib.sha256().digest_size


def directory() -> pathlib.Path:
    return pathlib.Path(os.environ.get("JSAMPLER_CACHE_DIR") or platformdirs.user_cache_dir("jsampler")).expanduser()


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build()` gave for `key`. A file starts with the digest of the rest, and a damaged one is built again."""
    try:
        path = directory() / hashlib.sha256(key.encode()).hexdigest()
    except RuntimeError:  # A container may run as a user that has no entry in /etc/passwd.
        _warn_once("the user's cache folder", "there is no home folder")
        return build()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        digest, content = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        if digest == hashlib.sha256(content).digest():
            return content
    content = build()
    _write(path, hashlib.sha256(content).digest() + content)
    return content


def _write(path: pathlib.Path, content: bytes) -> None:
    """A rename is atomic, so a reader sees a whole file however many processes write it."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        _warn_once(path.parent, error.strerror)
        with contextlib.suppress(OSError):
            partial.unlink()


@functools.cache
def _warn_once(folder: pathlib.Path | str, cause: str) -> None:
    warnings.warn(
        f"jsampler cannot keep compiled kernels in {folder} ({cause}), so each process will compile them again. "
        "Set JSAMPLER_CACHE_DIR to a folder that it can write to.",
        stacklevel=1,
    )
