"""Which of several leading axes an argument with fewer of them belongs to."""

from __future__ import annotations

Shape = tuple[int, ...]


def _fits(shape: Shape, whole: Shape) -> bool:
    return all(a in (1, b) for a, b in zip(shape, whole, strict=False))


def _broadcasts(shape: Shape, other: Shape) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(shape, other, strict=True))


def by_request(**leading: Shape) -> tuple[Shape, list[Shape]]:
    """The leading axes of a helper's result, and those of each argument with 1s added to match.

    An argument with fewer axes is per request, so it goes to the first ones. Only one that cannot be so is taken
    for the last ones, the draft positions. A mask that fits those adds no requests to the other arguments'.
    """
    rank = max(map(len, leading.values()))
    whole, aligned = (1,) * rank, {}
    for name, shape in sorted(leading.items(), key=lambda item: -len(item[1])):
        first, last = shape + (1,) * (rank - len(shape)), (1,) * (rank - len(shape)) + shape
        by_draft = not _broadcasts(first, whole) or (name == "mask" and _fits(last, whole) and not _fits(first, whole))
        aligned[name] = last if by_draft else first
        if not _broadcasts(aligned[name], whole):
            raise ValueError(f"{name} must have the leading axes {whole} of the other arguments, got {shape}")
        whole = tuple(b if a == 1 else a for a, b in zip(aligned[name], whole, strict=True))
    return whole, [aligned[name] for name in leading]


def refuse_if_ambiguous(name: str, given: Shape, rest: Shape, batch: Shape) -> None:
    """A sampler broadcasts `given` to the last axes of `batch`, as NumPy does. It may be meant for earlier ones."""
    if not set(given) - {1}:
        return
    missing = len(batch) - len(given)
    for start in range(missing):
        if _fits(given, batch[start:]):
            earlier = (1,) * start + given + (1,) * (missing - start)
            last = (1,) * missing + given
            more = ", ..." if rest else ""
            raise ValueError(
                f"{name} with shape {(*given, *rest)} fits more than one of the leading axes {batch}. "
                f"For a value per sequence, use the form [B, 1{more}], here {(*earlier, *rest)}. "
                f"For a value per position, use the form [1, T{more}], here {(*last, *rest)}."
            )
