"""What is wrong on the host raises, and the message names the argument and the value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsampler
from jsampler import History, SamplingParams, implementation, sample
from jsampler._backends.devices import Device
from jsampler._call.checking import check
from jsampler._call.description import Spec
from jsampler.sampling.op import SAMPLE
from pallas_kernels.spec.operands import Operands

KEY, X, IDS = np.zeros(2, np.uint32), np.zeros((2, 40), np.float32), np.zeros((2, 3), np.int32)
TARGET = np.zeros((2, 4, 40), np.float32)

CASES = {
    r"temperature .* -1": lambda: SamplingParams(temperature=-1),
    r"temperature .* nan": lambda: SamplingParams(temperature=[1, np.nan]),
    r"temperature .* 'hot'": lambda: SamplingParams(temperature="hot"),
    r"top_p .* 1.5": lambda: SamplingParams().replace(top_p=1.5),
    r"min_p .* -0.1": lambda: SamplingParams(min_p=np.array([0, -0.1])),
    r"top_k must be an integer.* 2.5": lambda: SamplingParams(top_k=2.5),
    r"repetition_penalty .* 0": lambda: SamplingParams(repetition_penalty=0),
    r"frequency_penalty=0.5 needs a history": lambda: sample(KEY, X, SamplingParams(frequency_penalty=0.5)),
    r"params must be a SamplingParams": lambda: sample(KEY, X, 0.7),
    r"top_k must have shape \(2,\).* \(3,\)": lambda: sample(KEY, X, SamplingParams(top_k=[1, 2, 3])),
    r"key must come from.* 0": lambda: sample(0, X),
    r"key must be one key.*\(2,\).*\(3,\)": lambda: sample(jax.random.split(jax.random.key(0), 3), X),
    r"key must come from.* uint32\[3\]": lambda: sample(np.zeros(3, np.uint32), X),
    r"logits must be float32.* int32": lambda: sample(KEY, IDS),
    r"logits must be an array, got NoneType": lambda: sample(KEY, None),
    r"logits must have shape.* \(\)": lambda: sample(KEY, X[0, 0]),
    r"logits must have shape.* \(2, 0\)": lambda: sample(KEY, X[:, :0]),
    r"vocab_size .* 41": lambda: sample(KEY, X, vocab_size=41),
    r"vocab_size must be a Python integer": lambda: jax.jit(lambda n: sample(KEY, X, vocab_size=n))(30),
    r"position .* -1": lambda: sample(KEY, X, position=-1),
    r"position must be an integer": lambda: sample(KEY, X, position=jnp.zeros(2)),
    r"mask must be bool or int32.* float32": lambda: sample(KEY, X, mask=X),
    r"mask must be bool or int32.* int64": lambda: sample(KEY, X, mask=np.full((2, 2), 2**31)),
    r"mask must have shape \(2, 2\).* \(2, 3\)": lambda: sample(KEY, X, mask=IDS),
    r"bias must have shape \(2, 40\).* \(2, 39\)": lambda: sample(KEY, X, bias=X[:, 1:]),
    r"bias values must have shape \(2, 3\)": lambda: sample(KEY, X, bias=(IDS, X)),
    r"bias ids must be integers": lambda: sample(KEY, X, bias=(X, X)),
    r"history must have shape \(2, 40\).* \(2, 30\)": lambda: sample(
        KEY, X, history=History.from_tokens(IDS, None, 30)
    ),
    r"num_logprobs .* 41": lambda: sample(KEY, X, num_logprobs=41),
    r"logprobs_mode .* 'raw'": lambda: sample(KEY, X, logprobs_mode="raw"),
    r"noise_dtype .*float16": lambda: sample(KEY, X, noise_dtype=jnp.float16),
    r"implementation .* 'triton'": lambda: sample(KEY, X, implementation="triton"),
    r"noise must have shape \(2, 40\).* \(40,\)": lambda: jsampler.topk_gumbel_sample(X, X[0]),
    r"noise must be float32 or float64": lambda: jsampler.topk_gumbel_sample(X, X.astype(np.float16)),
    r"topk .* 0": lambda: jsampler.topk_gumbel_sample(X, X, 0),
    r"inv_temperature .* -1": lambda: jsampler.topk_gumbel_sample(X, X, 1, -1),
    r"method .* 'tree'": lambda: jsampler.draft(KEY, X, method="tree", step=0),
    r"step .* -1": lambda: jsampler.draft(KEY, X, step=-1),
    r"draft_tokens must have shape \(2, 3\).* \(2, 2\)": lambda: jsampler.rejection_sample(KEY, TARGET, IDS[:, :2]),
    r"draft_probs must have shape \(2, 3, 40\)": lambda: jsampler.rejection_sample(KEY, TARGET, IDS, TARGET),
    r"num_drafts .* 4 for 3": lambda: jsampler.rejection_sample(KEY, TARGET, IDS, num_drafts=[1, 4]),
    r"mask must have shape \(2, 4, 40\)": lambda: jsampler.rejection_sample(KEY, TARGET, IDS, mask=TARGET[0] > 0),
    r"target_logits must have shape": lambda: jsampler.rejection_sample(KEY, X[0], IDS),
    r"tokens must have shape \(2, 2\)": lambda: jsampler.token_logprobs(X, IDS.T),
    r"token_logprobs has no kernel": lambda: jsampler.token_logprobs(X, IDS, implementation="interpret"),
    r"logits must have rows of one length": lambda: sample(KEY, [[0.0, 1.0], [0.0]]),
    r"bias values must match bias ids.*\[0, 1\] and \[1, 0\]": lambda: sample(KEY, X, bias=([[1], []], [[], [1.0]])),
    r"bias ids must be integers, got <U": lambda: sample(KEY, X, bias={"the": 1.0}),
    r"bias values must hold numbers": lambda: sample(KEY, X, bias={1: None}),
    r"bias ids must have shape \(2, 8\).*\(3, 8\)": lambda: sample(KEY, X, bias=[{1: 1.0}] * 3),
    r"mask must have the leading axes \(2,\).*\(3,\)": lambda: jsampler.allowed_ids_mask(
        IDS, 40, mask=np.ones((3, 40), bool)
    ),
    r"top_p must have rows of one length": lambda: SamplingParams(top_p=[[1], []]),
    r"prompt_tokens .* mixes numbers and lists": lambda: History.from_tokens([1, [2]], None, 40),
    r"min_length must be integers.* float64": lambda: jsampler.min_length_mask([1], 2.5, [3], 40),
    r"mask has an integer for each token": lambda: jsampler.allowed_ids_mask([1], 40, mask=np.ones(40, int)),
    r"window .* 0": lambda: History.from_tokens(IDS, None, 40, window=0),
    r"tokens must have shape \(2,\)": lambda: History.from_tokens(IDS, None, 40).append(IDS[0]),
    r"prompt_tokens must be integers": lambda: History.from_tokens(X, None, 40),
    r"at most 2097152 tokens in a row.* 2097153": lambda: sample(
        KEY, np.zeros(2**21 + 1, "f"), implementation="interpret"
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_error(message):
    with pytest.raises((ValueError, TypeError), match=message):
        CASES[message]()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_the_kernels_by_name_raise_on_a_cpu(transform):
    with (
        jax.default_device(jax.devices("cpu")[0]),
        pytest.raises(ValueError, match="'pallas' cannot run: the kernels need"),
    ):
        transform(lambda x: sample(KEY, x, implementation="pallas"))(X)


def test_leaving_the_kernels_out_on_a_gpu_warns_once():
    device = Device.other("a card of another maker", is_gpu=True)
    call = check(SAMPLE, Operands(logits=Spec(X.shape, X.dtype)))
    with pytest.warns(jsampler.FallbackWarning, match="runs on a card of another maker") as caught:
        targets = [implementation.resolve(None, call, device).name for _ in range(2)]
    assert targets == ["xla"] * 2 and len(caught) == 1
