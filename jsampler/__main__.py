"""Samples real language-model logits, or your own, and compares observed frequencies with exact ones.

Without a file, it also checks every route that this machine has against XLA.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import jsampler
from jsampler._cli.logit_files import model_logits, read_logits
from jsampler._cli.route_check import check_routes

_SHOWN_ROWS, _SHOWN_TOKENS = 8, 5
_DRAWS_AT_ONCE = 100


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m jsampler", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "logits", nargs="?", help="a .npy, .npz, .pt or .safetensors file of shape [V], [B, V] or [1, T, V]"
    )
    parser.add_argument("--array", metavar="NAME", help="which of the file's arrays holds the logits")
    parser.add_argument("--temperature", type=float, default=0.9, help="0 is greedy")
    parser.add_argument("--top-k", type=int, default=50, help="0 is off")
    parser.add_argument("--top-p", type=float, default=0.9, help="1 is off")
    parser.add_argument("--min-p", type=float, default=0.0, help="0 is off")
    parser.add_argument("--vocab-size", type=int, help="columns from here on are padding")
    parser.add_argument("--seed", type=int, default=0, help="any 64-bit integer")
    parser.add_argument("--draws", type=int, default=1000, help=f"for each of the first {_SHOWN_ROWS} rows")
    parser.add_argument("--noise-dtype", choices=["float32", "float64"], default="float32", help="of the race")
    parser.add_argument("--implementation", choices=["xla", "pallas"], help="None is the fastest that can run")
    return parser


def _draws(
    args: argparse.Namespace, params: jsampler.SamplingParams, row: np.ndarray, index: int, how: Any
) -> np.ndarray:
    """The tokens of one row at positions 0, 1, 2 and so on."""
    key = jax.random.fold_in(jsampler.seed_keys(args.seed), index)
    keys, rows = jax.numpy.broadcast_to(key, (_DRAWS_AT_ONCE,)), jax.numpy.broadcast_to(row, (_DRAWS_AT_ONCE, len(row)))
    options = {"vocab_size": args.vocab_size, "noise_dtype": args.noise_dtype, "implementation": how}
    return np.concatenate([
        jsampler.sample(keys, rows, params, position=first + np.arange(_DRAWS_AT_ONCE), **options).tokens
        for first in range(0, args.draws, _DRAWS_AT_ONCE)
    ])[: args.draws]  # fmt: skip


def _print_frequencies(tokens: np.ndarray, processed: np.ndarray) -> None:
    top = processed.max()
    exact = np.exp(processed.astype(np.float64) - top) if np.isfinite(top) else 1.0 * (processed == top)
    exact, observed = exact / exact.sum(), np.bincount(tokens, minlength=len(exact)) / len(tokens)
    likeliest = np.argsort(-exact, stable=True)[: min(_SHOWN_TOKENS, np.count_nonzero(exact))]
    print(f"  {'token':>8} {'observed':>9} {'exact':>7}")
    for token in likeliest:
        print(f"  {token:8} {observed[token]:9.4f} {exact[token]:7.4f}")
    if others := np.count_nonzero(processed > -np.inf) - len(likeliest):
        rest = [np.delete(x, likeliest).sum() for x in (observed, exact)]
        print(f"  {f'{others} more':>8} {rest[0]:9.4f} {rest[1]:7.4f}")


def _report_routes() -> int:
    failed = False
    for index, (route, calls, differing) in enumerate(check_routes()):
        verdict = f"DIFFERS in {'; '.join(differing)}" if differing else f"agrees in {calls} of {calls} calls"
        print("\nroutes against XLA\n" * (index == 0) + f"  {route + ':':26}{verdict}", flush=True)
        failed |= bool(differing)
    return int(failed)


def _run(args: argparse.Namespace) -> int:
    if args.draws < 1:
        raise ValueError(f"--draws must be at least 1, got {args.draws}")
    if args.array is not None and args.logits is None:
        raise ValueError("--array names an array in a file, but no file is given")
    params = jsampler.SamplingParams(args.temperature, args.top_k, args.top_p, args.min_p)
    if args.logits is None:
        logits, prompts, source = model_logits()
    else:
        logits, prompts, source = read_logits(args.logits, args.array), [], args.logits
    if args.noise_dtype == "float64":
        jax.config.update("jax_enable_x64", True)
    how: Any
    how, why = (args.implementation, "as asked") if args.implementation else jsampler.choose_implementation(logits)
    result = jsampler.sample(
        jsampler.seed_keys(args.seed), logits, params, vocab_size=args.vocab_size, noise_dtype=args.noise_dtype,
        implementation=how,
    )  # fmt: skip

    print(f"device:         {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    print(f"implementation: {how} ({why})")
    print(f"logits:         {list(logits.shape)} {logits.dtype} from {source}")
    print(f"parameters:     temperature {args.temperature}, top-k {args.top_k}, top-p {args.top_p}, min-p {args.min_p}")
    print(f"tokens:         {result.tokens.tolist()}")
    statuses, differing = [jsampler.Status(status) for status in result.status.tolist()], 0
    for index, status in enumerate(statuses):
        if status:
            print(f"status:         row {index} is {status.name}")
    shown = logits[:_SHOWN_ROWS]
    for index, processed in enumerate(np.asarray(jsampler.process_logits(shown, params, vocab_size=args.vocab_size))):
        if jsampler.Status.EMPTY not in statuses[index]:
            print(f"\nrow {index}{f', {prompts[index]!r}' if prompts else ''}, {args.draws} draws", flush=True)
            _print_frequencies(tokens := _draws(args, params, shown[index], index, how), processed)
            if how == "pallas":
                differing += int(np.sum(tokens != _draws(args, params, shown[index], index, "xla")))
    if how == "pallas":
        print(f"\nkernels against XLA: {f'{differing} draws DIFFER' if differing else 'they agree on every draw'}")
    return int(differing > 0) | (_report_routes() if args.logits is None else 0)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch may need the card too.
    try:
        return _run(args)
    except (ValueError, TypeError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):  # End quietly when piped into `head`.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.exit(main())
