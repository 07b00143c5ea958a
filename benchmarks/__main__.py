"""Runs benchmark suites, from the repository's root.

    python -m benchmarks --list
    python -m benchmarks headline --help
    python -m benchmarks headline speculative training --json=results.json

A flag goes to each of the named suites that has it.
"""

from __future__ import annotations

import difflib
import importlib
import itertools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from types import ModuleType
from typing import Any

from absl import app, flags

from benchmarks import catalogue
from benchmarks.catalogue import SUITES

FLAGS = flags.FLAGS
_LIST = flags.DEFINE_bool("list", False, "Describes the suites.")


def _check(name: str) -> None:
    if name not in SUITES:
        guesses = "".join(f" Did you mean {guess}?" for guess in difflib.get_close_matches(name, SUITES, 1))
        raise app.UsageError(f"there is no suite {name!r}.{guesses} The suites are {', '.join(SUITES)}.")
    catalogue.require(name, *SUITES[name].packages)


def _load(name: str) -> ModuleType:
    os.environ.update(SUITES[name].environment)
    return importlib.import_module(f"benchmarks.{SUITES[name].module}")


def _parse(arguments: list[str]) -> list[str]:
    """Sets the flags that are defined so far, and returns the other arguments."""
    try:
        return FLAGS([sys.argv[0], *arguments], known_only=True)[1:]
    except flags.Error as error:
        raise app.UsageError(str(error)) from error


def _refuse(unknown: list[str]) -> None:
    if unknown:
        raise app.UsageError(f"no named suite takes {' '.join(unknown)}. Name the suites first, and then the flags.")


def _load_with_flags(name: str, arguments: list[str]) -> tuple[ModuleType, list[str]]:
    """The suite's module, and the arguments that are not its flags."""
    module = _load(name)
    if "--help" in arguments:
        print(module.__doc__, FLAGS.module_help(module), FLAGS.module_help("benchmarks.reporting"), sep="\n")
        sys.exit()
    return module, _parse(arguments)


def _run_here(names: list[str], arguments: list[str]) -> int | None:
    module, unknown = _load_with_flags(names[0], arguments)
    _refuse(unknown)
    return module.main([sys.argv[0], *names])


def _commands(groups: list[list[str]], arguments: list[str]) -> list[list[str]]:
    """Each group's command. A module's flags are forgotten once read, so that the next may have the same names."""
    commands, unknown = [], arguments
    for names in groups:
        module, left = _load_with_flags(names[0], arguments)
        unknown = [argument for argument in unknown if argument in left]
        own = FLAGS.get_flags_for_module(module)
        given = [line for flag in own if flag.present for line in flag.serialize().splitlines()]
        commands.append([sys.executable, "-m", "benchmarks", *names, *given])
        for flag in own:
            delattr(FLAGS, flag.name)
    _refuse(unknown)
    return commands


def _run_apart(groups: list[list[str]], arguments: list[str]) -> int:
    """A process for each group, since a suite sets JAX up in its own way, and must start with empty caches."""
    environment = dict(os.environ)  # Loading the suites changes it.
    commands = _commands(groups, arguments)
    merged: dict[str, Any] = {"environment": {}, "results": []}
    failed = []
    for number, (names, command) in enumerate(zip(groups, commands, strict=True), 1):
        title = " ".join(names)
        print(f"\n{title} ({number} of {len(groups)})", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            part = pathlib.Path(folder, "part.json")
            if subprocess.run([*command, f"--json={part}"], env=environment).returncode:
                failed.append(title)
            if FLAGS.json and part.exists():
                saved = json.loads(part.read_text())
                merged["environment"] |= saved["environment"]
                merged["results"] += [{"suite": title, **row} for row in saved["results"]]
                pathlib.Path(FLAGS.json).write_text(json.dumps(merged, indent=1))
    if failed:
        print(f"FAILED: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


def _list_suites(arguments: list[str]) -> None:
    _refuse(_parse(arguments))
    if not _LIST.value:
        raise app.UsageError("name a suite. --list describes them.")
    for name, suite in SUITES.items():
        needs = f" Needs {' and '.join(suite.packages)}." if suite.packages else ""
        print(f"{name:17} {suite.description}{needs}")


def main(argv: list[str]) -> int | None:
    names = list(itertools.takewhile(lambda argument: not argument.startswith("-"), argv[1:]))
    arguments = argv[1 + len(names) :]
    if not names or "--list" in arguments:
        _list_suites(arguments)
        return 0
    by_module: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        _check(name)
        by_module.setdefault(SUITES[name].module, []).append(name)
    groups = list(by_module.values())
    return _run_here(groups[0], arguments) if len(groups) == 1 else _run_apart(groups, arguments)


def _parse_later(argv: list[str]) -> list[str]:
    """A suite's flags exist only once `main` has loaded it."""
    FLAGS.mark_as_parsed()
    return argv


if __name__ == "__main__":
    app.run(main, flags_parser=_parse_later)
