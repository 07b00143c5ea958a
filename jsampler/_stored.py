"""Opens what earlier releases pickled: classes that have since moved or been removed, and layers with no checksums.

A pickle may name a module of `pallas_kernels` before it imports this one. So those modules stay as files.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from pallas_kernels.spec import screen

# A module that is gone: the one name that pickles take from it, and the module that has that name now.
_MOVED = {
    "jsampler.reports": ("warn", "jsampler.engines.reports"),
    "jsampler.torch.dispatch": ("Route", "jsampler.torch"),
    "jsampler.torch.flags": ("FlagReporter", "jsampler.engines.flags"),
    "jsampler.torch.generation": ("Generate", __name__),
    "jsampler.torch.processor": ("LogitsProcessor", __name__),
}


def _look_up(module: str, name: str) -> Any:
    moved, home = _MOVED[module]
    if name != moved:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{home}:{name}")


for _module in _MOVED:
    sys.modules[_module] = types.ModuleType(_module)
    vars(sys.modules[_module])["__getattr__"] = functools.partial(_look_up, _module)


def removed(name: str) -> ImportError:
    return ImportError(
        f"jsampler.torch.{name} was removed in 0.2.0. Call jsampler.engines.transformers.enable(model) once, "
        "and then model.generate(..., do_sample=True, seed=...) with transformers' own sampling options."
    )


class _Removed:
    """It holds the attributes that were stored, and raises the upgrade step when it is used."""

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise removed(type(self).__name__)


class Generate(_Removed):
    pass


class LogitsProcessor(_Removed):
    flush = _Removed.__call__


def upgrade_layers(layer_class: Any, quantised_class: Any, refresh: Callable[[Any], Any]) -> None:
    """Makes `layer_class` refresh an old layer as it opens, since nothing tells whether it was stale when saved.

    Pickle gives a named tuple's fields to `__new__`, which the body of a `NamedTuple` may not define.
    """
    build = layer_class.__new__

    @functools.wraps(build)
    def new(*arguments: Any, **keywords: Any) -> Any:
        layer = build(*arguments, **keywords)
        if type(layer.quantised) is not screen.Quantised:
            return layer
        return refresh(layer._replace(quantised=quantised_class(*layer.quantised)))

    layer_class.__new__ = staticmethod(new)
