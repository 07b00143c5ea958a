"""The module that pickled output layers name in stored format 1."""

from __future__ import annotations

from typing import Any, NamedTuple

from pallas_kernels.output_layer.constants import *  # noqa: F403


class Quantised(NamedTuple):
    """Pickles of version 0.1 name this class. `jsampler._ops.output_layer.migration` replaces it as they open."""

    weights: Any
    rows: Any
    columns: Any
