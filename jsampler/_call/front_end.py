"""What an operation's logic asks of an array library, so that it is written once for JAX and PyTorch."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from jsampler._arrays.libraries import is_tensor
from jsampler._call.bias import sparse_pair
from jsampler._call.description import Operation, Shape
from pallas_kernels.spec.operands import Operands, Results

# A call's arguments by name. `given` are operands as the user wrote them, with `params` and `history` whole, and
# `options` are static. Whoever is handed such a dict may change it, since an eager call would feel a copy.
Arguments: TypeAlias = dict[str, Any]


def settle(options: Arguments, params: Any) -> Arguments:
    """Fills in the options that follow from others. No `logprobs_mode` means raw logprobs, except beside a kept set."""
    if options.get("truncate") is True:
        options["truncate"] = params.may_truncate()
    if options.get("logprobs_mode", "") is None:
        if options["num_logprobs"] is not None and (options.get("max_kept") is not None or options.get("return_kept")):
            raise TypeError(
                "logprobs_mode is required when logprobs and a kept set are returned together. Pass "
                'logprobs_mode="processed_logprobs" for what token_logprobs(kept=...) and kept_logprobs compute, or '
                '"raw_logprobs" for the model\'s own logprobs, as in version 0.1.'
            )
        options["logprobs_mode"] = "raw_logprobs"
    return options


class FrontEnd(abc.ABC):
    """Takes a user's values in, and runs an `Operation` or plain array code on them.

    Attributes:
      package: the module whose `History` it takes.
      any_key: for a call whose token nobody reads.
    """

    package: str
    any_key: Any

    def call(self, operation: Operation, given: Arguments, options: Arguments) -> Results[Any]:
        return self.execute(operation, self.gather(given, options), options)

    def gather(self, given: Arguments, options: Arguments) -> Operands[Any]:
        """The operands of a call. It also settles `options`."""
        if "key" in given:
            self.resolve_seed(given, given.get("logits", given.get("probs")), options.get("method"))
        if "params" not in given:
            return Operands.of(self.converted(given))
        params = self.parameters(given.pop("params"))
        settle(options, params)
        if (bias := given.pop("bias", None)) is not None:
            pair = None if is_tensor(bias) else sparse_pair(bias)
            given.update({"bias_ids": pair[0], "bias_values": pair[1]} if pair else {"bias": bias})
        if (history := given.pop("history", None)) is not None:
            if getattr(history, "_package", None) != self.package:
                raise TypeError(f"history must be a {self.package}.History, got {type(history)}")
            given.update(history.operands())
        named = self.converted(given)
        named.update(params.operands(history is not None))
        return Operands.of(named)

    def resolve_seed(self, given: Arguments, like: Any, method: str | None = None) -> None:
        """Fixes the noise in `given`, for a call on the device of `like`. A JAX key is fixed already."""
        return None

    def beside(self, x: Any) -> FrontEnd:
        """The front end that puts new arrays where `x` is. JAX places them by itself."""
        return self

    def vocab_shards(self, inputs: Operands[Any], options: Arguments) -> int:
        """How many parts the vocabulary has, of which the caller passed one."""
        return 1

    @abc.abstractmethod
    def parameters(self, params: Any) -> Any:
        """`params` as this library's `SamplingParams`."""

    @abc.abstractmethod
    def converted(self, given: Arguments) -> dict[str, Any]:
        """Operands by name, in the forms that `execute` takes. An optional one that is None is left out."""

    @abc.abstractmethod
    def execute(self, operation: Operation, inputs: Operands[Any], options: Arguments) -> Results[Any]:
        """Checks a call, and runs it in the kernels or in XLA."""

    @abc.abstractmethod
    def integers(self, name: str, value: Any) -> Any:
        """Ids or lengths as an array. Ragged lists are padded with -1."""

    @abc.abstractmethod
    def array(self, name: str, value: Any) -> Any:
        """Flags, bits or floats as an array."""

    @abc.abstractmethod
    def arange(self, size: int) -> Any:
        """0 to `size - 1`."""

    def padded(self, ids: Any, axes: int = 1) -> Any:
        """`ids`, with as much -1 added to its last `axes` as saves compilations."""
        return ids

    def reshaped(self, x: Any, shape: Shape) -> Any:
        return x.reshape(shape)

    @abc.abstractmethod
    def values(self, x: Any) -> np.ndarray | None:
        """`x` on the host, or None if it is being traced or captured."""

    @abc.abstractmethod
    def run(self, function: Callable[..., Any], static: tuple[Any, ...], batch: Shape, **arrays: Any) -> Any:
        """The array code `function(*static, **arrays)`, whose results start with the axes `batch`."""

    @abc.abstractmethod
    def in_chunks(self, function: Callable[[Arguments], Any], size: int, rows: Arguments) -> Any:
        """`function(rows)`, which treats each row by itself and returns a tuple, called on `size` rows at a time."""
