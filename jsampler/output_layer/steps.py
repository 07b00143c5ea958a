"""A draw from hidden states: bound every logit, screen, rescore the candidates, draw, and flag stale rows."""

from __future__ import annotations

import abc
import math
from typing import Any

from jsampler._call import limits
from jsampler._call.description import Operation
from jsampler._call.front_end import FrontEnd, settle
from jsampler._call.hidden import check_states
from jsampler.output_layer import checks, choice, xla
from jsampler.output_layer.choice import Settings
from jsampler.output_layer.quantising import Quantised
from jsampler.results import SampleResult, sample_result
from jsampler.sampling.op import SAMPLE
from pallas_kernels.output_layer.rescore import warps_for
from pallas_kernels.output_layer.screen import plan_screen
from pallas_kernels.spec.operands import Operands, Results
from pallas_kernels.spec.options import Status

SCREEN = Operation("screen", ("kept",), xla.screen, plan_screen)

_SCREEN_OPTIONS = "vocab_size", "order", "truncate", "noise_dtype", "implementation"
_STALE = int(Status.STALE)


def select_rescored(xp: Any, logits: Any, wanted: Any, edited: Any, others: Any) -> tuple[Any, ...]:
    """What `rescore_kernels` give, from every logit, the candidates as bools, and whether each token's row changed."""
    if others is None:
        changed = xp.asarray((wanted & edited).any(axis=1, keepdims=True), dtype=xp.int32)
        return logits, xp.tile(changed, (1, warps_for(-(-logits.shape[1] // 32))))
    return (xp.where(wanted, xp.where(edited, -math.inf, logits), others),)


def flag_stale(xp: Any, status: Any, changed: Any) -> Any:
    """What `flag_kernels` give."""
    stale = (changed != 0).any(axis=1).reshape(status.shape)
    return xp.where(stale, status | _STALE, status)


class Steps(abc.ABC):
    """One call. Each library has a subclass, which supplies the products with the layer.

    `inputs` are the operands of `sample`, without the logits. The products have one batch axis, as `states` has.
    """

    xp: Any
    front: FrontEnd

    def __init__(
        self, hidden: Any, weight: Any, bias: Any, quantised: Quantised[Any], params: Any, settings: Settings
    ) -> None:
        checks.check_layer(weight, bias)
        check_states(hidden, weight)
        limits.one_of("implementation", settings.implementation, (None, "xla", "pallas", "interpret"))
        self.weight, self.bias, self.quantised = weight, bias, quantised
        self.params, self.settings = self.front.parameters(params), settings
        self.batch = tuple(hidden.shape[:-1])
        self.states = self._flat(hidden)
        self.options = settle(settings._asdict(), self.params)
        self.mode, self.truncate = self.options["logprobs_mode"], self.options["truncate"]

    @abc.abstractmethod
    def has_kernels(self) -> bool:
        """Whether the products run in the kernels."""

    @abc.abstractmethod
    def product(self) -> Any:
        """Every logit, summed in float32, with the caller's batch axes."""

    @abc.abstractmethod
    def bounds(self) -> Any:
        """A lower and an upper bound on every logit, from the int8 copy."""

    @abc.abstractmethod
    def rescore(self, candidates: Any, others: Any = None) -> Any:
        """The results of `rescore_kernels`."""

    @abc.abstractmethod
    def flag(self, status: Any, changed: Any) -> Any:
        """`status`, with `STALE` in each row in which `rescore` met changed weights."""

    def obstacle(self) -> str | None:
        """Why no row can be screened."""
        reports = self.settings.num_logprobs is not None or self.settings.return_entropy
        if reports and not str(self.mode).startswith("processed"):
            return f"logprobs_mode={self.mode!r} needs every logit"
        return None

    def drawback(self) -> str | None:
        """Why the screen may take longer than the product."""
        if not self.has_kernels():
            return "the screen pays only in the GPU kernels"
        return choice.drawback(self.states.shape[0], self.weight, self.params, self.settings)

    def choose(self) -> tuple[str, str]:
        reason = self.obstacle() or self.drawback()
        return ("product", reason) if reason else ("screen", "every row needs few of its logits")

    def gather(self, **given: Any) -> Operands[Any]:
        self.front.resolve_seed(given, self.states)
        return self.front.gather({**given, "params": self.params}, {})

    def candidates(self, inputs: Operands[Any]) -> Any:
        """As bits. A stale layer's bounds mean nothing, so a row that meets one is screened again without them."""
        self._require_screen()
        if not self.states.shape[0]:
            nothing = self._flat(self.product())
            return self._batched(self.screen(inputs, nothing, nothing))
        lower, upper = self._tight_bounds(inputs)
        _, changed = self.rescore(self.screen(inputs, lower, upper))
        stale = (changed != 0).any(axis=1, keepdims=True)
        lower = self.xp.where(stale, -math.inf, lower)
        upper = self.xp.where(stale, math.inf, upper)
        return self._batched(self.screen(inputs, lower, upper))

    def sample(self, inputs: Operands[Any], screen: bool | None) -> SampleResult[Any]:
        if screen is None:
            screen = self.choose()[0] == "screen"
        if not limits.static_flag("screen", screen) or not self.states.shape[0]:
            return sample_result(self.draw(inputs, logits=self.product()))
        self._require_screen()
        candidates = self.screen(inputs, *self._tight_bounds(inputs))
        logits, changed = self.rescore(candidates)
        drawn = self.draw(inputs, logits=self._batched(logits), mask=self._batched(candidates))
        return sample_result(Results.of({**drawn.named, "status": self.flag(drawn.status, changed)}))

    def screen(self, inputs: Operands[Any], lower: Any, upper: Any) -> Any:
        """As bits, the tokens that can change the result if every logit lies within its bounds."""
        bounded = Operands.of({**inputs.named, "logits": self._batched(lower), "upper": self._batched(upper)})
        options = {name: self.options[name] for name in _SCREEN_OPTIONS}
        options["shown"] = choice.shown(self.settings)
        return self._flat(self.front.execute(SCREEN, bounded, options).kept)

    def draw(self, inputs: Operands[Any], **computed: Any) -> Results[Any]:
        return self.front.execute(SAMPLE, Operands.of({**inputs.named, **computed}), self.options)

    def _require_screen(self) -> None:
        if reason := self.obstacle():
            raise ValueError(f"the screen cannot run: {reason}")
        checks.check_copy(self.weight, self.quantised)

    def _tight_bounds(self, inputs: Operands[Any]) -> tuple[Any, Any]:
        lower, upper = self.bounds()
        if self.truncate and choice.tightens(*self.states.shape):
            (lower,) = self.rescore(self.screen(inputs, lower, lower), lower)
        return lower, upper

    # An eager reshape takes microseconds, so neither is made for the usual batch of one axis.
    def _flat(self, x: Any) -> Any:
        return x if len(self.batch) == 1 else x.reshape(math.prod(self.batch), x.shape[-1])

    def _batched(self, x: Any) -> Any:
        return x if len(self.batch) == 1 else x.reshape(*self.batch, x.shape[-1])
