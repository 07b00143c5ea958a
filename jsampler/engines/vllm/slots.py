"""vLLM's sampling state, as tables that jsampler reads by slot."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from jsampler.engines.vllm import triton_kernels

_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_REALS = ("temperature", "top_p", "min_p", *_PENALTIES, "draft_temperature")


class Constraints(NamedTuple):
    """What `triton_kernels.constrain` reads of a slot, in this order."""

    arrival: int  # Tells a request from the earlier ones in its slot.
    prompt_len: int
    penalised: int
    num_biases: int
    num_allowed: int
    num_bad_words: int
    num_stops: int
    min_len: int
    has_grammar: int


def _fields(table: Any, slots: int, int64: Any, float32: Any) -> dict[str, Any]:
    """The parts of one int32 array, which is a NumPy array or a tensor."""
    seeds, top_k, reals = 2 * slots, 3 * slots, (3 + len(_REALS)) * slots
    return {
        "key": table[:seeds].view(int64),
        "top_k": table[seeds:top_k],
        **dict(zip(_REALS, table[top_k:reals].view(float32).reshape(-1, slots), strict=True)),
        "constraints": table[reals:].reshape(slots, -1),
    }


class Slots:
    """vLLM keeps the parameters in host memory. One copy brings them to the device, whenever requests arrive."""

    are_drafted_here = False  # Or else `draft_temperature` must be the one that vLLM drafts at.

    def __init__(self, sampler: Any) -> None:
        self._states, self._requests = sampler.sampling_states, sampler.req_states
        self._biases, self._penalties, self._bad_words = sampler.logits_processors[:3]
        slots, device = self._requests.max_num_reqs, self._requests.device
        self._host_table = np.zeros((3 + len(_REALS) + len(Constraints._fields)) * slots, np.int32)
        self._table = torch.zeros(len(self._host_table), dtype=torch.int32, device=device)
        self._host = _fields(self._host_table, slots, np.int64, np.float32)
        self._host["top_p"][:] = self._host["repetition_penalty"][:] = 1
        self._device = _fields(self._table, slots, torch.int64, torch.float32)
        self._marked = torch.zeros((slots, 2), dtype=torch.int32, device=device)  # An arrival, and a length of text.
        self.temperature, self.draft_temperature = self._device["temperature"], self._device["draft_temperature"]
        self.upload()

    def add(self, slot: int, has_grammar: bool) -> bool:
        """Takes the request that vLLM has just put into `slot`. Returns whether it needs the `adjusted` operands."""
        states, biases, host = self._states, self._biases, self._host
        host["key"][slot] = states.seeds.np[slot]
        host["top_k"][slot] = states.top_k.np[slot] % self._requests.vocab_size  # The whole vocabulary means none.
        for name in ("temperature", "top_p", "min_p"):
            host[name][slot] = getattr(states, name).np[slot]
        for name in _PENALTIES:
            host[name][slot] = getattr(self._penalties, name).np[slot]
        # Before 0.36, drafts are drawn at the target's temperature.
        host["draft_temperature"][slot] = getattr(states, "draft_temperature", states.temperature).np[slot]
        if has_grammar and self.are_drafted_here:
            # vLLM may cut the drafts off at the first that a grammar forbids, which would bias any but greedy ones.
            host["draft_temperature"][slot] = 0
        host["constraints"][slot] = constraints = Constraints(
            arrival=(int(host["constraints"][slot, 0]) + 1) % 2**31,
            prompt_len=self._requests.prompt_len.np[slot],
            penalised=self._penalties.use_penalty[slot],
            num_biases=biases.num_logit_bias.np[slot],
            num_allowed=biases.num_allowed_token_ids.np[slot],
            num_bad_words=self._bad_words.num_bad_words.np[slot],
            num_stops=biases.num_stop_token_ids.np[slot],
            min_len=biases.min_lens.np[slot],
            has_grammar=biases.restore_when_all_masked.np[slot],
        )
        return bool(constraints.penalised or constraints.num_bad_words or biases.use_logit_bias[slot])

    def upload(self) -> None:
        async_tensor_h2d(self._host_table, out=self._table)

    def plain(self) -> dict[str, Any]:
        """The operands of requests with no penalty, bias or ban."""
        filters = {name: self._device[name] for name in ("key", "temperature", "top_k", "top_p", "min_p")}
        return filters | dict(zip(_PENALTIES, (1.0, 0.0, 0.0), strict=True))

    def adjusted(self, width: int) -> dict[str, Any]:
        """The operands of any requests, for logits of that width. A step adds its `masks`."""
        penalties, num_words = self._penalties, -(-width // 32)
        if (missing := width - penalties.output_bin_counts.shape[1]) > 0:
            # Such logits can give a token past `vocab_size`, which vLLM would count in the next slot's row.
            missing_words = num_words - penalties.prompt_bin_mask.shape[1]
            penalties.output_bin_counts = torch.nn.functional.pad(penalties.output_bin_counts, (0, missing))
            penalties.prompt_bin_mask = torch.nn.functional.pad(penalties.prompt_bin_mask, (0, missing_words))
        return self.plain() | {
            **{name: self._device[name] for name in _PENALTIES},
            "counts": penalties.output_bin_counts[:, :width],
            "seen": penalties.prompt_bin_mask[:, :num_words],
            "bias_ids": self._biases.logit_bias_token_ids.gpu,
            "bias_values": self._biases.logit_bias.gpu,
        }

    def masks(self, rows: dict[str, Any], logits: Tensor, width: int) -> Tensor:
        """The bits of what allowed ids, `min_tokens` and bad words leave to each of a step's `rows`.

        It also brings the `adjusted` operands up to date. `logits` are read only for a request that has a grammar.
        """
        slots, biases, words = rows["slots"], self._biases, self._bad_words
        target_rows, drafts = rows.get("target_rows", slots), rows.get("draft_tokens", slots)
        masks = slots.new_empty((*target_rows.shape, -(-width // 32)))
        text, seen = self._requests.all_token_ids.gpu, self._penalties.prompt_bin_mask
        lists = biases.logit_bias_token_ids.gpu, biases.allowed_token_ids.gpu, biases.stop_token_ids.gpu
        offsets, word_tokens = words.bad_word_offsets.gpu, words.bad_word_token_ids.gpu
        triton_kernels.constrain[tuple(target_rows.shape)](
            masks, width, slots, rows["position"], drafts, logits, logits.stride(0), target_rows,
            self._device["constraints"], self._marked, text, text.stride(0), self._requests.total_len.gpu, seen,
            seen.stride(0), *lists, offsets, offsets.stride(0), word_tokens, word_tokens.stride(0),
            *(table.shape[1] for table in lists),
        )  # fmt: skip
        return masks
