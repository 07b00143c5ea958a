"""Where PyTorch's noise comes from: a seed and a position, or a generator."""

import functools

import numpy as np
import pytest

from tests.cases import chi_square, thorough

torch = pytest.importorskip("torch")
jt = pytest.importorskip("jsampler.torch")

FLAT, IDS = torch.ones(2, 500), torch.zeros(2, 1, dtype=torch.int64)
SAMPLERS = {
    "sample": lambda seed, **how: jt.sample(seed, FLAT, **how).tokens,
    "random_sample": lambda seed, **how: jt.random_sample(seed, FLAT, **how),
    "draft": lambda seed, **how: jt.draft(seed, FLAT, step=0, **how).tokens,
    "sample_recovered": lambda seed, **how: jt.sample_recovered(seed, FLAT, IDS[:, 0], **how),
    "rejection_sample": lambda seed, **how: jt.rejection_sample(seed, FLAT[:, None], IDS[:, :0], **how).tokens,
    "verify_tree": lambda seed, **how: jt.verify_tree(seed, FLAT[:, None], IDS, [-1], **how).tokens,
}
FIRST, *OTHERS = SAMPLERS


def is_fresh(draw):
    return len({str(draw().tolist()) for _ in range(4)}) == 4


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("seed", [0, torch.tensor(0), torch.arange(2)], ids=["integer", "scalar", "rows"])
def test_a_seed_needs_a_position(name, seed):
    with pytest.raises(TypeError, match=r"position is required.*seed=None"):
        SAMPLERS[name](seed)


@pytest.mark.parametrize("name", [FIRST, *thorough(*OTHERS)])
def test_without_a_seed_the_noise_is_that_of_a_generator(name):
    torch.manual_seed(0)
    first = SAMPLERS[name](None)
    assert is_fresh(lambda: SAMPLERS[name](None)) and is_fresh(lambda: SAMPLERS[name](None, position=5))
    state, generator = torch.get_rng_state(), torch.Generator().manual_seed(0)
    assert torch.equal(SAMPLERS[name](generator), first) and is_fresh(lambda: SAMPLERS[name](generator))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("shape", "slots"), [((4,), [1, 1, 1, 1]), *thorough(((), None), ((2, 2), None))], ids=["slots", "lone", "axes"]
)
def test_every_row_has_fresh_noise_of_its_own(device, shape, slots):
    torch.manual_seed(0)
    logits = torch.zeros(*shape, 4000, device=device)
    tokens = torch.stack([jt.sample(None, logits, slots=slots).tokens for _ in range(2)])
    assert tokens.shape == (2, *shape) and len(tokens.unique()) == tokens.numel()


@pytest.mark.parametrize("name", ["draft", "rejection_sample"])
@pytest.mark.parametrize("seed", [None, torch.Generator()], ids=["None", "generator"])
def test_coupled_drafts_refuse_fresh_noise(name, seed):
    with pytest.raises(ValueError, match="same seed and position"):
        SAMPLERS[name](seed, method="coupled")


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["token", "block"])
def test_speculation_without_a_seed_is_lossless(method):
    """Seeded, with a false-alarm rate of 1e-4. A Q other than the drafter's is the planted bias."""
    torch.manual_seed(0)
    target, rows = torch.tensor([0.1, 0.2, 0.3, 0.4]), 20_000

    def p_value(power):
        """Of the first two tokens. A second round supplies the second where the first round emitted only one."""
        rounds = []
        for _ in range(2):
            drafted = [jt.draft(None, target.flip(0).log().repeat(rows, 1), step=i, method=method) for i in range(2)]
            tokens, probs = (torch.stack([getattr(x, name) for x in drafted], 1) for name in ("tokens", "probs"))
            q = torch.nn.functional.normalize(probs**power, 1, -1)
            rounds.append(jt.rejection_sample(None, target.log().repeat(rows, 3, 1), tokens, q, method=method).tokens)
        second = torch.where(rounds[0][:, 1] >= 0, rounds[0][:, 1], rounds[1][:, 0])
        return chi_square(np.bincount(4 * rounds[0][:, 0] + second), np.outer(target.double(), target.double()))

    assert p_value(1) > 1e-4 > p_value(0.8)


@pytest.mark.thorough
def test_a_compiled_step_has_fresh_noise_in_each_of_its_calls():
    torch.manual_seed(0)
    torch.compiler.reset()
    draw = functools.partial(SAMPLERS["sample"], None)
    step = torch.compile(lambda: torch.stack([draw(), draw()]), fullgraph=True, backend="aot_eager")
    assert is_fresh(step) and not torch.equal(*step())
