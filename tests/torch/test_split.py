"""A vocabulary that is split over processes, which talk through gloo on loopback. `split_worker.py` has the checks."""

import pathlib
import subprocess
import sys

import pytest

from tests.cases import thorough

torch = pytest.importorskip("torch")

_ON_A_GPU = [pytest.mark.kernels, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")]


@pytest.mark.parametrize(
    ("where", "size"), [*thorough(("cpu", 2), ("cpu", 3), ("cpu", 4)), pytest.param("cuda", 2, marks=_ON_A_GPU)]
)
def test_ranks_get_the_results_of_one_device(where, size, tmp_path):
    logs = [tmp_path / f"{rank}.log" for rank in range(size)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            command = [
                sys.executable,
                "-m",
                "tests.torch.split_worker",
                where,
                str(rank),
                str(size),
                tmp_path / "store",
            ]
            with log.open("w") as output:
                ranks.append(
                    subprocess.Popen(command, stdout=output, stderr=output, cwd=pathlib.Path(__file__).parents[2])
                )
        statuses = [rank.wait(400) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert statuses == [0] * size, "\n".join(log.read_text()[-3000:] for log in logs)
