"""transformers' plug-in: `enable(model)`, then `model.generate(..., do_sample=True, seed=7)`."""

from __future__ import annotations

import functools
from typing import Any

import torch
import transformers

from jsampler._call.types import Implementation
from jsampler.engines.hooks import Engine
from jsampler.engines.transformers import methods

__all__ = ["disable", "enable"]

ENGINE = Engine("transformers", tested="5.27.1")


def enable(model: Any, *, noise_dtype: torch.dtype = torch.float32, implementation: Implementation = None) -> None:
    """Makes `model.generate` draw its tokens with `jsampler.torch.sample`.

    Every option of the call and of the model's `generation_config` keeps its meaning. `generate` also takes `seed`: an
    integer for the call, or a list with one for each prompt or each returned sequence. Without it, the seeds come from
    PyTorch's generator. A row with a `Status` flag gets a `RuntimeWarning`.

    Args:
      model: a model that can generate, or a wrapper that forwards attributes to one, as `torch.compile`'s does.
      noise_dtype, implementation: as in `sample`.

    Returns:
      None. The model is changed in place, and no other model is.

    >>> config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8)
    >>> model = transformers.GPT2LMHeadModel(config).eval()
    >>> enable(model)
    >>> texts = [model.generate(torch.tensor([[5]]), do_sample=True, max_new_tokens=4, seed=7) for _ in range(2)]
    >>> torch.equal(*texts)
    True
    """
    model = _unwrapped(model)
    ENGINE.require_attributes(model, " ".join(methods.HOOKS))
    if type(model)._sample is not transformers.GenerationMixin._sample:
        raise ValueError(f"{type(model).__name__} has a decoding loop of its own, in which jsampler cannot draw")
    for name in ("generate", *methods.HOOKS):
        if name in vars(model) and not _is_hooked(model, name):
            raise ValueError(f"this model's {name} has been replaced by other code, so jsampler cannot hook into it")
    # A partial is copied and pickled with its model, and then belongs to the copy.
    model.generate = functools.partial(methods.generate, model, noise_dtype, implementation)
    for name, hook in methods.HOOKS.items():
        setattr(model, name, functools.partial(hook, model))


def disable(model: Any) -> None:
    """Gives `model` transformers' own sampler back. It does nothing to a model that has it.

    Args:
      model: as in `enable`.

    Returns:
      None.

    >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8))
    >>> enable(model)
    >>> disable(model)
    """
    model = _unwrapped(model)
    for name in ("generate", *methods.HOOKS):
        if _is_hooked(model, name):
            delattr(model, name)


def _unwrapped(model: Any) -> Any:
    """The object whose methods a call of `model.generate` runs."""
    if not hasattr(model, "_sample"):
        raise TypeError(f"model must be a transformers model that can generate, got {type(model).__name__}")
    return model._sample.__self__


def _is_hooked(model: Any, name: str) -> bool:
    method = vars(model).get(name)
    return isinstance(method, functools.partial) and method.func in (methods.generate, *methods.HOOKS.values())
