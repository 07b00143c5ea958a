"""Checks, when a plug-in starts, that the engine still has the hooks that it was written for."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import inspect
import operator
import os
import pkgutil

from packaging.version import Version

ALLOW_UNTESTED = "JSAMPLER_ALLOW_UNTESTED"


@dataclasses.dataclass(frozen=True)
class Engine:
    """A distribution, and the newest version of it that a plug-in was tested with."""

    name: str
    tested: str

    def refuse_newer(self) -> None:
        """A new release can add a setting that the plug-in would ignore, while every hook stays as it was."""
        installed = importlib.metadata.version(self.name)
        if Version(installed).release > Version(self.tested).release and os.environ.get(ALLOW_UNTESTED) != "1":
            raise RuntimeError(
                f"jsampler's plug-in was tested with {self.name} up to {self.tested}, and {installed} may have "
                f"sampling settings that it would ignore. Upgrade jsampler, or set {ALLOW_UNTESTED}=1 to run it anyway."
            )

    def require(self, target: str, parameters: str | None = None) -> None:
        """`target` is "module:name". `parameters` lists all that it takes, with spaces between."""
        try:
            found = pkgutil.resolve_name(target)
        except (ModuleNotFoundError, AttributeError) as error:
            raise self.moved(f"{target} is missing ({error})") from error
        if parameters is not None and (takes := " ".join(inspect.signature(found).parameters)) != parameters:
            raise self.moved(f"{target} takes ({takes}), not ({parameters})")

    def require_attributes(self, owner: object, names: str) -> None:
        try:
            operator.attrgetter(*names.split())(owner)
        except AttributeError as error:
            raise self.moved(str(error)) from error

    def moved(self, cause: str) -> RuntimeError:
        """Raises `PackageNotFoundError` where the engine is not installed at all."""
        installed = importlib.metadata.version(self.name)
        return RuntimeError(
            f"jsampler's plug-in was tested with {self.name} {self.tested}, and cannot hook into {installed}: {cause}"
        )
