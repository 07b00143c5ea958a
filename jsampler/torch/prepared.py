"""One kind of call, built ahead for every batch size. An engine's step then compiles nothing and checks nothing."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from jsampler.torch import bridge, dispatch, routes
from jsampler.torch.direct import Launches
from pallas_kernels.spec.operands import Operands, Results

# The batch sizes that kernels are planned for. The last fills any card, so it serves every larger batch too.
_PLANNED_SIZES = (1, 8, 32, 64, 128, 256)


class Prepared:
    """A call of the public `function` on operands by name, for batches of up to `most` rows.

    Args:
      function: the sampler's name.
      static: its static keywords. `implementation` is "pallas" or "xla".
      example: gives operands for a batch size. Every later call must have their names, dtypes, strides and alignments.
      most: the largest batch.
    """

    def __init__(
        self, function: str, static: Mapping[str, Any], example: Callable[[int], dict[str, Any]], most: int
    ) -> None:
        self._function, self._static, self._example = function, static, example
        self._direct = static["implementation"] == "pallas"
        if self._direct:
            self._sizes = _PLANNED_SIZES[: bisect.bisect_left(_PLANNED_SIZES, most) + 1]
        else:
            self._sizes = tuple({min(bridge.bucket(rows), most) for rows in range(1, most + 1)})
        self._planned: dict[int, Launches] = {}
        self._by_rows: dict[int, Launches] = {}

    def builds(self) -> list[Callable[[], None]]:
        """For `precompile`, which must run them before the first call."""
        return [functools.partial(self._build, rows) for rows in self._sizes]

    def _build(self, rows: int) -> None:
        if not self._direct:
            self(rows, self._example(rows))
            return
        launches, *_ = routes.prepare(self._function, Operands(**self._example(rows)), self._static, forced=False)
        assert isinstance(launches, Launches)
        self._planned[rows] = launches

    def __call__(self, rows: int, operands: dict[str, Any]) -> Results[Tensor]:
        if not self._direct:
            return dispatch.run(self._function, Operands.of(operands), self._static)
        if (launches := self._by_rows.get(rows)) is None:
            size = next((size for size in self._sizes if size >= rows), self._sizes[-1])
            launches = self._by_rows[rows] = self._planned[size].for_rows(rows)
        return launches(Operands.of(operands))
