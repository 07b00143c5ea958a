"""Opens the pickled output layers of version 0.1, which have no checksums."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from array_api_compat import is_array_api_obj

from jsampler._ops.output_layer.quantising import Quantised
from pallas_kernels.spec import screen


def upgrade_pickles(layer_class: Any, refresh: Callable[[Any], Any]) -> None:
    """Makes `layer_class` refresh an old layer as it opens, since nothing tells whether it was stale when saved.

    Pickle gives a named tuple's fields to `__new__`, which the body of a `NamedTuple` may not define.
    """
    build = layer_class.__new__

    @functools.wraps(build)
    def new(*arguments: Any, **keywords: Any) -> Any:
        layer = build(*arguments, **keywords)
        if type(layer.quantised) is not screen.Quantised:
            return layer
        layer = layer._replace(quantised=Quantised(*layer.quantised))
        return refresh(layer) if is_array_api_obj(layer.weight) else layer  # It may hold shapes alone.

    layer_class.__new__ = staticmethod(new)
