from types import SimpleNamespace

import pytest

from jsampler import Status

torch = pytest.importorskip("torch")

from jsampler.engines import flags

ON_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_A_GPU)])
def test_steps_that_share_a_copy_keep_their_own_names(device, monkeypatch):
    now, messages = [1.0], []
    monkeypatch.setattr(flags, "time", SimpleNamespace(monotonic=lambda: now[0]))
    reporter = flags.FlagReporter(messages.append)
    reporter.interval = 10

    def step(seconds, **statuses):
        now[0] += seconds
        reporter.add(torch.tensor([*statuses.values()], device=device), f"at {now[0]:.0f}", [*statuses])

    step(0, a=0)
    step(1, a=0, b=Status.STALE, c=0)
    step(1, c=0)
    step(1, d=Status.BAD_PARAMS, c=0)
    assert not messages
    step(9, c=0)
    if device == "cuda":
        torch.cuda.synchronize()
    step(1, e=Status.STALE)
    assert messages == [
        "jsampler flagged the logits at 2: request b is STALE",
        "jsampler flagged the logits at 4: request d is BAD_PARAMS",
    ]
    assert reporter.seen == Status.STALE | Status.BAD_PARAMS
    reporter.flush()
    assert messages[2:] == ["jsampler flagged the logits at 14: request e is STALE"]
    assert reporter.flagged_rows == 3
