"""Checks a call's shapes, dtypes and options against the table of operands, and describes the call."""

from __future__ import annotations

from typing import Any, get_args

import jax.numpy as jnp
import numpy as np

from jsampler._call import axes, limits
from jsampler._call.description import Call, Operation, Shape, Spec, View
from jsampler._call.types import LogprobsMode, Method
from pallas_kernels.block.layout import ceil_div
from pallas_kernels.spec.noise import Purpose
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import ORDERS, UNLIMITED, Options
from pallas_kernels.spec.record import Axis, Entry, Kind

_F32, _F64, _I32, _I64, _U32, _BOOL = map(np.dtype, ("f4", "f8", "i4", "i8", "u4", "?"))
_STORED_AS = {
    Kind.FLOATS: (_F32, np.dtype(jnp.bfloat16), np.dtype("f2"), _F64),
    Kind.WIDE_FLOATS: (_F32, _F64),
    Kind.INT32: (_I32,),
    Kind.FLAGS: (_BOOL, _I32, _U32),
}


def argument(entry: Entry, inputs: Operands[Any]) -> str:
    """The name by which the caller knows one of a call's `inputs`."""
    has_drafts = inputs.has(Operands.draft_tokens) or inputs.has(Operands.node_tokens)
    is_target = entry in (Operands.logits, Operands.probs) and has_drafts
    return f"target_{entry.name}" if is_target else entry.argument


class _Checker:
    """`rows` is the axis of a request's rows as the caller gives it, which only a verification has."""

    def __init__(self, specs: Operands[Spec], verifies: bool, vocab_size: int | None, shards: int) -> None:
        self.specs, self.shards, shape = specs, shards, specs.main.shape
        self.main = Operands.logits if specs.has(Operands.logits) else Operands.probs
        if (indices := specs.target_rows) is not None:
            if not indices.shape or indices.shape[-1] == 0:
                raise self.wrong_shape(Operands.target_rows, "[..., S + 1]")
            if len(shape) != 2 or (shape[0] == 0 and 0 not in indices.shape):
                raise self.wrong_shape(self.main, "[R, V]", " with R >= 1, since target_rows is given")
            shape = (*indices.shape, shape[-1])
        own_axes = 2 if verifies else 1
        if len(shape) < own_axes or 0 in shape[-own_axes:]:
            raise self.wrong_shape(self.main, "[..., S + 1, V]" if verifies else "[..., V]", " with V >= 1")
        self.batch, self.rows = shape[:-own_axes], shape[-own_axes:-1]
        self.vocab = self.width = shape[-1] * shards
        if self.width > 2**28:
            raise self.wrong_shape(self.main, "[..., V]", " with V <= 2**28")
        if vocab_size is not None:
            self.vocab = limits.static_integer("vocab_size", vocab_size, 1, self.width)
        self.free_axes: dict[Axis, Shape] = {}  # Those whose length the first operand that has them sets.
        self.slot_tables: dict[Entry, int] = {}  # The length of each that has an axis of slots.

    def wrong_shape(self, entry: Entry, wanted: Any, remark: str = "") -> ValueError:
        source = Operands.bias if entry is Operands.row_bias else entry
        name, shape = argument(entry, self.specs), self.specs.named[source.name].shape
        return ValueError(f"{name} must have shape {wanted}{remark}, got {shape}")

    def dtype(self, entry: Entry, given: np.dtype) -> np.dtype:
        """The one that back ends get."""
        if entry.is_integer:
            wanted, fits = "integers", given.kind in "iu"
            stored = _I64 if given.itemsize == 8 else _I32  # An unsigned value that does not fit becomes negative.
            stored = _U32 if given == _U32 and entry.kind is Kind.COUNTERS else stored
        elif entry.kind is Kind.REALS:
            wanted, fits, stored = "real numbers", given.kind not in "bc", _F32
        else:
            wanted, fits = " or ".join(map(str, _STORED_AS[entry.kind])), given in _STORED_AS[entry.kind]
            stored = _I32 if given == _U32 else given
        if not fits:
            raise TypeError(f"{argument(entry, self.specs)} must be {wanted}, got {given}")
        return stored

    def row_axis(self, entry: Entry, shape: Shape) -> Shape:
        if not self.rows or not {Axis.ROWS, Axis.DRAFTS} & set(entry.axes):
            return ()
        if Axis.DRAFTS in entry.axes:
            return (self.rows[0] - 1,)
        if entry.axes == (Axis.ROWS,):
            return self.rows
        if entry.broadcasts and len(shape) < 2:
            return ()
        return (1,) if entry.broadcasts and shape[-2] == 1 else self.rows

    def last_axis(self, entry: Entry, spec: Spec, rows: Shape) -> Shape:
        axis, found = entry.last_axis(spec.dtype), spec.shape[-1:]
        if axis in (None, Axis.ROWS, Axis.DRAFTS):
            return ()
        if axis is Axis.CHOSEN:
            return self.free_axes.setdefault(axis, spec.shape[len(self.batch) :][:1])
        if axis in (Axis.ENTRIES, Axis.WINDOW, Axis.STOPS, Axis.NORMALISER, Axis.LISTED):
            return self.free_axes.setdefault(axis, found or (1,))
        if axis is Axis.TOKENS and found == (self.width // self.shards,):
            return found
        least, greatest = (ceil_div(n, 32) if axis is Axis.WORDS else n for n in (self.vocab, self.width))
        if not found or not least <= found[0] <= greatest:
            remark = "" if least == greatest else f", or as few as {least} columns"
            raise self.wrong_shape(entry, (*self.batch, *rows, greatest), remark)
        return found

    def batch_axes(self, entry: Entry, shape: Shape, rest: Shape) -> Shape:
        """Those of `shape` before `rest`, with 1 for each that it leaves out."""
        split = len(shape) - len(rest)
        given, batch = shape[:split], (1,) * (len(self.batch) - split) + shape[:split]
        fits = split >= 0 and shape[split:] == rest and len(batch) == len(self.batch)
        fits = fits and all(a in (1, b) for a, b in zip(batch, self.batch, strict=True))
        if not fits or (not entry.broadcasts and given != self.batch):
            raise self.wrong_shape(entry, (*self.batch, *rest), " or broadcast to it" * entry.broadcasts)
        if split < len(self.batch):
            axes.refuse_if_ambiguous(argument(entry, self.specs), given, rest, self.batch)
        return batch

    def table_shape(self, entry: Entry, shape: Shape, rest: Shape) -> Shape:
        """One entry that every slot shares is a table of length 1."""
        by_slot = entry.picked_by == "slots"
        if by_slot and entry.broadcasts and shape == rest:
            return (1, *rest)
        if not shape or shape[1:] != rest or (by_slot and shape[0] == 0):
            wanted = ", ".join(map(str, ("N" if by_slot else "R", *rest)))
            raise self.wrong_shape(entry, f"[{wanted}]", f", since {entry.picked_by} is given")
        if by_slot:
            self.slot_tables[entry] = shape[0]
        return shape

    def num_slots(self) -> int:
        lengths = self.slot_tables
        most = max(lengths.values(), default=limits.INT32_MAX)
        for entry, length in lengths.items():
            if length != most and not (length == 1 and entry.broadcasts):
                longest = max(lengths, key=lengths.__getitem__).argument
                raise ValueError(f"{entry.argument} has {length} slots, but {longest} has {most}")
        return most

    def view(self, entry: Entry, spec: Spec) -> View:
        dtype, rows = self.dtype(entry, spec.dtype), self.row_axis(entry, spec.shape)
        last = self.last_axis(entry, spec, rows)
        if self.specs.is_table(entry):
            return View(entry.name, None, self.table_shape(entry, spec.shape, last), dtype)
        if rows and last and entry.broadcasts and len(spec.shape) != len(self.batch) + 2:
            raise self.wrong_shape(entry, (*self.batch, *rows, *last))  # [B, V] could be mistaken for [S + 1, V].
        batch = self.batch_axes(entry, spec.shape, rows + last)
        left_out = (1,) * (len(entry.axes) - len(rows + last))
        return View(entry.name, batch, left_out + rows + last, dtype)

    def keys(self, spec: Spec) -> dict[str, View]:
        words = () if spec.dtype == _I64 else (2,)
        kind, found = "key" if words else "seed", spec.shape[: len(spec.shape) - len(words)]
        if spec.shape == words and self.batch:
            return {"key": View("key", None, words or (1,), spec.dtype)}
        if self.specs.slots and spec.shape != words:
            if spec.shape[1:] != words or not spec.shape[0]:
                raise ValueError(f"with slots, {kind} must be one {kind}, or one per slot; got shape {found}")
            self.slot_tables[Operands.slot_keys] = spec.shape[0]
            return {"slot_keys": View("key", None, spec.shape, spec.dtype)}
        if spec.shape == (*self.batch, *words):
            return {"row_keys": View("key", self.batch, words, spec.dtype)}
        raise ValueError(f"{kind} must be one {kind}, or one per row with shape {self.batch}; got shape {found}")

    def has_row_axis(self, spec: Spec) -> bool:
        """Whether a dense bias has a row for each draft position. With slots, two axes are always a table."""
        if self.specs.slots and len(spec.shape) == 2:
            return False
        return bool(self.rows) and len(spec.shape) >= len(self.batch) + 2

    def views(self) -> Operands[View]:
        views = {}
        for name, entry in Operands.TABLE.items():
            if (spec := self.specs.named.get(name)) is None:
                continue
            if entry.kind is Kind.KEYS:
                views.update(self.keys(spec))
            elif entry is Operands.bias and self.has_row_axis(spec):
                views["row_bias"] = self.view(Operands.row_bias, spec)._replace(source=name)
            else:
                views[name] = self.view(entry, spec)
        return Operands(**dict(sorted(views.items())))


def _require_one_q(specs: Operands[Spec]) -> None:
    if (specs.draft_probs or specs.q_ids) and specs.draft_logits:
        raise ValueError("give draft_probs or draft_logits, not both")
    if specs.draft_rows and not specs.q:
        raise ValueError("draft_rows picks rows of draft_probs or draft_logits, and neither is given")
    if specs.q_ids and (specs.q_ids.shape != specs.q_probs.shape or specs.q_ids.shape[-1:] == (0,)):
        found = f"{specs.q_ids.shape} and {specs.q_probs.shape}"
        raise ValueError(f"the ids and probs of draft_probs must have one shape [..., N] with N >= 1, got {found}")


def _with_effect(views: Operands[View], options: Options) -> Operands[View]:
    """Leaves out the operands that cannot change a result, since a back end must read all that it is given."""
    no_q = dict.fromkeys(("draft_probs", "draft_logits", "draft_temperature", "q_ids", "q_probs"))
    no_flat_q = dict.fromkeys((*no_q, "draft_rows", "num_draft_rows"))
    if views.bias_ids and views.bias_ids.rest[-1] == 0:
        views = views.replace(bias_ids=None, bias_values=None)
    if views.stop_ids and views.stop_ids.rest[-1] == 0:
        views = views.replace(stop_ids=None)
    if views.draft_tokens and views.draft_tokens.rest == (0,):
        views = views.replace(draft_tokens=None, **no_flat_q)
    if views.by_row.rest[0] == 1:  # Only drafts push tokens out of a window, or follow a stop.
        views = views.replace(num_output=None, stop_ids=None)
    if options.method == "coupled":
        views = views.replace(**no_flat_q)
    if views.q and views.q.rest[0] == 0:  # `draft_rows` flags whoever needs a row.
        views = views.replace(**no_q)
    if not options.logprobs_mode.startswith("processed"):
        views = views.replace(kept=None)
    if views.has(Operands.tokens) and options.logprobs_mode.startswith("raw"):
        views = views.replace(mask=None, bias=None, bias_ids=None, bias_values=None)
    return views


def _results(operation: Operation, checker: _Checker, options: Options) -> Results[Spec]:
    main = checker.specs.main
    entries = [Results.TABLE[name] for name in operation.results]
    entries += [Results.entropy] * options.return_entropy
    if checker.specs.cotangent is not None:
        entries = [Results.gradient]
    entries += [Results.logprob_ids, Results.logprob_values, Results.ranks] * (options.num_logprobs is not None)
    entries += [Results.kept] * options.return_kept + [Results.probs] * options.return_probs
    entries += [Results.kept_ids, Results.kept_count] * (options.max_kept is not None)
    entries += [Results.q_ids, Results.q_probs] * options.lists_probs
    lengths = {
        Axis.ROWS: (1,) if operation.keeps_row_axis else checker.rows,
        Axis.TOKENS: main.shape[-1:],
        Axis.WORDS: (ceil_div(checker.width, 32),),
        Axis.LOGPROBS: ((options.num_logprobs or 0) + 1,),
        Axis.NORMALISER: (4,),
        Axis.KEPT: (options.max_kept or 0,),
        Axis.LISTED: (options.max_probs or 0,),
        **checker.free_axes,
    }
    dtypes = {Kind.INT32: _I32, Kind.FLOATS: main.dtype, Kind.WIDE_FLOATS: _F64 if main.dtype == _F64 else _F32}

    def spec(entry: Entry) -> Spec:
        shape = tuple(length for axis in entry.axes for length in lengths[axis])
        return Spec(shape, options.index_dtype if entry.is_integer else dtypes[entry.kind])

    return Results(**{entry.name: spec(entry) for entry in entries})


def check(
    operation: Operation,
    specs: Operands[Spec],
    *,
    vocab_size: int | None = None,
    noise_dtype: Any = _F32,
    method: str = "token",
    num_logprobs: int | None = None,
    logprobs_mode: str = "raw_logprobs",
    return_kept: bool = False,
    max_kept: int | None = None,
    return_probs: bool = False,
    max_probs: int | None = None,
    return_entropy: bool = False,
    shown: int | None = None,
    candidates: int | None = None,
    truncate: bool = True,
    order: str = "vllm",
    index_dtype: np.dtype = _I32,
    vocab_shards: int = 1,
) -> Call:
    """Describes a call of `operation`, or raises. With `vocab_shards`, the inputs are one shard's."""
    checker = _Checker(specs, operation.verifies, vocab_size, vocab_shards)
    _require_one_q(specs)
    views = checker.views()
    if num_logprobs is not None:
        num_logprobs = limits.static_integer("num_logprobs", num_logprobs, -1, checker.vocab)
        num_logprobs = checker.vocab if num_logprobs == -1 else num_logprobs
    order, truncate = limits.one_of("order", order, tuple(ORDERS)), limits.static_flag("truncate", truncate)
    method = limits.one_of("method", method, get_args(Method))
    return_probs = limits.static_flag("return_probs", return_probs)
    options = Options(
        vocab=checker.vocab,
        noise_dtype=views.uniform.dtype if views.uniform else limits.noise_type("noise_dtype", noise_dtype),
        index_dtype=index_dtype,
        purpose=Purpose.SAMPLE if method == "coupled" else operation.purpose,
        method=method,
        num_logprobs=num_logprobs,
        logprobs_mode=limits.one_of("logprobs_mode", logprobs_mode, get_args(LogprobsMode)),
        return_kept=limits.static_flag("return_kept", return_kept) and max_kept is None,
        max_kept=None if max_kept is None else limits.static_integer("max_kept", max_kept, 1, 2**28),
        return_probs=return_probs and max_probs is None,
        max_probs=None if max_probs is None else limits.static_integer("max_probs", max_probs, 1, 2**28),
        lists_probs=return_probs and max_probs is not None,
        return_entropy=limits.static_flag("return_entropy", return_entropy),
        shown=shown if shown is None or shown < checker.vocab else UNLIMITED,
        candidates=candidates,
        truncate=truncate,
        order=ORDERS[order if truncate else "vllm"],  # With no filters, all orders are one program.
        num_slots=checker.num_slots(),
    )
    return Call(operation, options, checker.batch, _with_effect(views, options), _results(operation, checker, options))
