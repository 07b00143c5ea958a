"""Calls and objects whose results and pickles are in `release/`, as the releases made them.

Files named `7d5667b.*` are from that commit, and the others from e25fb9a, which had none of the `later` things.
"""

import inspect

import jax
import numpy as np

import jsampler

V = 9000
LOGITS = (np.sin(np.arange(4 * 3 * V) ** 1.1) * 4).astype(np.float32).reshape(4, 3, V).round(2)
FIRST, DRAFTS = LOGITS[:, 0], LOGITS[:, :2].argmax(-1).astype(np.int32)
UNIFORM = ((np.arange(4 * V) * 0.618) % 1).astype(np.float32).reshape(4, V)
KEYS = np.array([[0, 1], [2, 3], [4, 5], [2**32 - 1, 7]], np.uint32)
PARAMS = jsampler.SamplingParams([0.9, 1, 1.2, 0], [50, 0, 0, 0], [0.9, 0.5, 1, 1], [0, 0, 0.1, 0])


def history(window=None):
    return jsampler.History.from_tokens(DRAFTS, DRAFTS[:, :1], V, window=window)


def _verify(method):
    return lambda **how: jsampler.rejection_sample(KEYS, LOGITS, DRAFTS, None, PARAMS, method=method, **how).tokens


CALLS = {
    "sample": lambda **how: [jsampler.sample(KEYS, FIRST, PARAMS, position=at, **how).tokens for at in (0, 2**32 - 1)],
    "one key": lambda **how: jsampler.sample(KEYS[1], FIRST, **how).tokens,
    "penalties": lambda **how: (
        jsampler.sample(KEYS, FIRST, PARAMS.replace(repetition_penalty=2), history=history(), **how).tokens
    ),
    "draft": lambda **how: jsampler.draft(KEYS, FIRST, PARAMS, step=2, **how).tokens,
    "random_sample": lambda **how: jsampler.random_sample(KEYS, UNIFORM, **how),
    "sample_recovered": lambda **how: jsampler.sample_recovered(KEYS, UNIFORM, DRAFTS[:, 0], UNIFORM[::-1], **how),
    "topk_gumbel_sample": lambda **how: jsampler.topk_gumbel_sample(FIRST, UNIFORM, **how),
    **{f"verify by {method}": _verify(method) for method in ("token", "block", "coupled")},
}


def as_lists(tree):
    return jax.tree.map(lambda x: x.tolist(), tree)


def signatures(module):
    """For each public function, class and method: its arguments' names and kinds, and whether each has a default."""
    members = {name: getattr(module, name) for name in module.__all__}
    for name in ("History", "SamplingParams"):
        members |= {f"{name}.{key}": x for key, x in inspect.getmembers(members[name], callable) if key[0] != "_"}
    return {
        name: [[p.name, p.kind.name, p.default is not p.empty] for p in inspect.signature(x).parameters.values()]
        for name, x in members.items()
        if name not in ("Status", "FallbackWarning")
    }


def jax_objects():
    few = np.arange(3, dtype=np.int32)
    logprobs = jsampler.Logprobs(few, few, few)
    return {
        "params": PARAMS,
        "histories": [jsampler.History.from_tokens([[1, 39]], [[2, 2]], 40, window=window) for window in (None, 3)],
        "mask": jsampler.allowed_ids_mask([[1, 31, 39]], 40),
        "results": [
            jsampler.SampleResult(few, few, logprobs, few),
            jsampler.DraftResult(few, few, few),
            jsampler.RejectionResult(few, few, few),
            jsampler.PaddedDrafts(few, few, None, few),
        ],
        "others": [jsampler.Status.EMPTY | jsampler.Status.BAD_PARAMS, jsampler.Choice("xla", "why")],
        "warning": jsampler.FallbackWarning,
    }


def torch_objects():
    import torch

    import jsampler.torch as jt

    return {
        "params": jt.SamplingParams(0.9, torch.tensor([50]), frequency_penalty=0.5),
        "history": jt.History.from_tokens(torch.tensor([[1, 39]]), torch.tensor([[2, 2]]), 40),
        "route": jt.Route("direct", "pallas", "why"),
    }


def _later_state():
    return dict(params=PARAMS.replace(compound_penalty=1.5, soft_cap=30.0), history=history(2))


def _from_hidden(**how):
    layer = jsampler.prepare_output_layer(LOGITS.reshape(12, V).T)
    return jsampler.sample_from_hidden(KEYS, UNIFORM[:, :12], layer, PARAMS, screen=True, **how).tokens


LATER_CALLS = {
    "order": lambda **how: jsampler.sample(KEYS, FIRST, PARAMS, order="temperature_last", **how).tokens,
    "slots": lambda **how: jsampler.sample(KEYS, FIRST, slots=[3, 0, 1, 2], **_later_state(), **how).tokens,
    "verify_tree": lambda **how: (
        jsampler.verify_tree(KEYS, LOGITS, DRAFTS[:, [0, 0, 1]], [-1, 0, 1], PARAMS, **how).tokens
    ),
    "redraw": lambda **how: jsampler.sample_with_redraw(KEYS, FIRST, DRAFTS, PARAMS.replace(top_k=1), **how).tokens,
    "from hidden": _from_hidden,
}


def later_jax_objects():
    few = np.arange(3, dtype=np.int32)
    kept = jsampler.KeptIds(few, few)
    return {**jax_objects(), **_later_state(), "later": [jsampler.TreeResult(few, few, few, few), kept]}


def later_torch_objects():
    import torch

    import jsampler.torch as jt

    return {
        **torch_objects(),
        "params": jt.SamplingParams(0.9, torch.tensor([50]), compound_penalty=1.5, top_n_sigma=3.0),
        "history": jt.History.from_tokens(torch.tensor([[1, 39]]), torch.tensor([[2, 2]]), 40, window=3),
    }
