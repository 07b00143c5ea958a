"""`python -m benchmarks`: its list, its errors, and how it shares flags among suites."""

import importlib.util
import json
import subprocess
import sys

import jax
import pytest
from absl import app

from benchmarks import catalogue
from benchmarks.catalogue import SUITES
from tests.api.test_docs import ROOT


def run(*arguments, python=()):
    command = [sys.executable, *python, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)


def test_the_list_describes_every_suite_and_loads_none():
    result = run("--list", python=["-X", "importtime"])
    assert [line.split()[0] for line in result.stdout.splitlines()] == list(SUITES)
    assert " absl.flags\n" in result.stderr and " jax\n" not in result.stderr


def test_every_module_in_the_folder_is_listed():
    found = {f"suites.{path.stem}" for path in ROOT.glob("benchmarks/suites/[a-z]*")}
    assert found == {suite.module for suite in SUITES.values() if suite.module.startswith("suites.")}


def test_an_unknown_suite_is_refused_before_any_runs():
    result = run("growth", "headlines")
    assert result.returncode and "no suite 'headlines'. Did you mean headline?" in result.stderr


def test_a_missing_package_is_named():
    with pytest.raises(app.UsageError, match=r"a suite needs .* pip install not_installed$"):
        catalogue.require("a suite", "pytest", "not_installed")


@pytest.mark.thorough
def test_every_suite_loads_beside_the_others_and_a_misspelt_flag_is_refused():
    names = [name for name, suite in SUITES.items() if all(map(importlib.util.find_spec, suite.packages))]
    result = run(*names, "--out=unused.npz", "--vocab=64", "--vocabulary=64")
    assert result.returncode and "--vocabulary=64. Name the suites first" in result.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name, suite in SUITES.items() if suite.module == "suites.speed"])
def test_a_speed_suite_builds_its_kinds_of_comparison(name, monkeypatch):
    """On short rows, so that a change of the API shows without a GPU. Building one checks its tokens."""
    pytest.importorskip("torch")
    from benchmarks.suites.speed import goals

    monkeypatch.setattr(goals, "WIDE", 512)
    first_of_kind = {}
    for case in getattr(goals, name)(None):
        first_of_kind.setdefault(case.build.func, case)
    assert first_of_kind
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for case in first_of_kind.values():
            assert case.build().ours(1) is not None


@pytest.mark.thorough
def test_suites_take_their_own_flags_and_share_one_file(tmp_path):
    path = tmp_path / "results.json"
    result = run("growth", "noise_quality", "--steps", "20", "--max_batch=1", "--draws=1e5", f"--json={path}")
    assert result.returncode == 0, result.stderr
    assert "tenths: 9/10" in result.stderr
    rows = json.loads(path.read_text())["results"]
    assert [row["steps"] for row in rows if row["suite"] == "growth"] == [*range(2, 22, 2)]
    assert {row["draws"] for row in rows if row["suite"] == "noise_quality"} == {7 * 2**14}
