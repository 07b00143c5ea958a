"""The constants of the bound on an int8 product. docs/output_layer.md proves it."""

from __future__ import annotations

from typing import Any, NamedTuple

MAX_DEPTH = 2**14  # The largest H.
DEPTH_STEP = 128  # H is padded to a multiple of this.
MOST = 127  # The largest magnitude of an int8.
LOW_PLANE = 128  # A state's second int8 counts steps of the first divided by this.
TINY_NORM = 2.0**-40  # No norm counts as less, which covers whatever underflows.
HUGE_NORM = 2.0**40  # A larger one counts as infinite, so no sum that is bounded can overflow.


class Quantised(NamedTuple):
    """Pickles of version 0.1 name this class. `jsampler._ops.output_layer.migration` replaces it as they open."""

    weights: Any
    rows: Any
    columns: Any
