"""The module that pickled output layers name in stored format 1."""

from __future__ import annotations

from typing import Any, NamedTuple


class Quantised(NamedTuple):
    """Pickles of version 0.1 name this class. `jsampler._stored` replaces it as they open."""

    weights: Any
    rows: Any
    columns: Any
