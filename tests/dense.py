"""What a trainer computes, written densely in float64, and a small rollout to compute it on."""

import dataclasses
import functools

import numpy as np

import jsampler


class Dense:
    """Of scaled logits `z` `[..., V]`, with -inf for the dropped ones, and of `tokens` `[..., n]`."""

    def __init__(self, z, temperature, tokens):
        self.kept, self.temperature, self.tokens = z > -np.inf, np.asarray(temperature, np.float64), tokens
        normaliser = np.logaddexp.reduce(z.astype(np.float64), -1, keepdims=True)
        self.every = np.where(self.kept, z - np.where(self.kept, normaliser, 0), 0)
        self.probs = np.where(self.kept, np.exp(self.every), 0)
        self.logprobs = np.take_along_axis(np.where(self.kept, self.every, -np.inf), tokens, -1)
        self.entropy = -(self.probs * self.every).sum(-1)

    def gradient(self, by_logprob, by_entropy):
        """Of the weighted sum of both, in the logits."""
        by_logprob = np.where(self.logprobs > -np.inf, by_logprob, 0)
        chosen = (by_logprob[..., None] * (self.tokens[..., None] == np.arange(self.probs.shape[-1]))).sum(-2)
        slope = by_logprob.sum(-1, keepdims=True) + by_entropy[..., None] * (self.every + self.entropy[..., None])
        return (chosen - self.probs * slope) / self.temperature[..., None]


@dataclasses.dataclass
class Rollout:
    hidden: np.ndarray
    weight: np.ndarray
    logits: np.ndarray
    params: jsampler.SamplingParams
    tokens: np.ndarray
    bits: np.ndarray
    kept: jsampler.KeptIds

    @property
    def overflowed(self):
        return self.kept.count > self.kept.ids.shape[-1]

    def expected(self, by_logprob, by_entropy):
        """The logprobs, the entropy, and the gradients in the hidden states and the weights."""
        hidden, weight, temperature = self.hidden.astype("f8"), self.weight.astype("f8"), self.params.temperature
        flags = np.asarray(jsampler.unpack_mask(self.bits, len(weight)))
        z = np.where(flags, hidden @ weight.T / temperature[..., None], -np.inf)
        dense = Dense(z, temperature, self.tokens[..., None])
        gradient = dense.gradient(by_logprob[..., None], by_entropy)
        return dense.logprobs[..., 0], dense.entropy, gradient @ weight, np.einsum("btv,bth->vh", gradient, hidden)


@functools.cache
def rollout(dtype=np.float32):
    """2 sequences of 5 tokens, some of whose kept sets do not fit their 12 ids."""
    rng = np.random.default_rng(0)
    hidden, weight = rng.normal(size=(2, 5, 8)).astype(dtype), rng.normal(size=(200, 8)).astype(dtype)
    logits, key = hidden.astype("f4") @ weight.astype("f4").T, np.array([0, 1], np.uint32)
    params = jsampler.SamplingParams(np.array([[0.7], [1.0]]), top_p=0.9)
    drawn = jsampler.sample(key, logits, params, return_kept=True)
    kept = jsampler.KeptIds(*map(np.array, jsampler.sample(key, logits, params, max_kept=12).kept))
    return Rollout(hidden, weight, logits, params, np.array(drawn.tokens), np.array(drawn.kept), kept)


def assert_as_dense(ours, expected, rtol, atol):
    """The weights' gradient comes last. Listed sets give a part of it in its own type, which the rest may cancel."""
    for actual, wanted in zip(ours[:-1], expected[:-1], strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=rtol, atol=atol)
    error = abs(np.asarray(ours[-1], np.float64) - expected[-1])
    assert (error <= atol + 2 * rtol * abs(expected[-1]).max(1, keepdims=True)).all()
