"""vLLM's samplers and their state, with no model: requests go in, and a test gives each step its logits."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers, post_update
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.states import RequestState

from jsampler.engines import vllm as plugin

VOCAB, STEPS, PROMPT = 200, 2, [3, 5, 8, 31]


class Steps:
    def __init__(
        self,
        requests,
        *,
        stock=False,
        method="standard",
        device="cpu",
        size=8,
        draft_logits=None,
        draft_scale=None,
        **options,
    ):
        """`requests` are the arguments of each `SamplingParams`. vLLM gives them slots from the last one down."""
        self.device, size, self.draft_logits = torch.device(device), max(len(requests) + 1, size), draft_logits
        self.state = RequestState(size, 64, 4 * size, STEPS, VOCAB, self.device)
        config = SimpleNamespace(
            reasoning_config=None, speculative_config=SimpleNamespace(draft_temperature_scale=draft_scale)
        )
        self.sampler = Sampler(
            config, size, VOCAB, self.device, self.state, num_speculative_tokens=STEPS + 1, **options
        )
        speculation = SimpleNamespace(
            num_speculative_tokens=STEPS, enable_adaptive_verification=False, rejection_sample_method=method,
            fly_entropy_threshold=0.3, fly_entropy_top_k=3, fly_window_size=None,
            synthetic_acceptance_rates=[1.0] * STEPS,
        )  # fmt: skip
        self.verifier = RejectionSampler(self.sampler, speculation, self.device)
        if not stock:
            plugin.Sampler.adopt(self.sampler)
            plugin.RejectionSampler.adopt(self.verifier, draft_logits)
        self.texts = {}
        for name, request in enumerate(requests):
            self.add(str(name), request)
        self.apply()

    def add(self, name, request, output=()):
        params = request if isinstance(request, SamplingParams) else SamplingParams(**request)
        self.texts[name] = [*PROMPT, *output]
        self.state.add_request(name, len(PROMPT), self.texts[name], len(self.texts[name]) - 1, 32)
        self.sampler.add_request(self.state.req_id_to_index[name], params)

    def apply(self):
        self.state.apply_staged_writes()
        self.sampler.apply_staged_writes()
        self.state.prefill_len.np[:] = 0  # vLLM verifies no draft in the step that ends a prefill.
        self.state.prefill_len.copy_to_uva()

    def step(self, logits, drafts=None, *, commit=True):
        """`logits` are flat: for each request a row, and one more for each of its drafts."""
        batch = self.batch(drafts or [[]] * len(self.texts))
        logits = logits.to(self.device, copy=True)
        output = self.verifier(logits, batch, self.draft_logits) if drafts else self.sampler(logits, batch)
        if commit:
            post_update(
                batch.idx_mapping, self.state.num_computed_tokens.gpu, self.state.last_sampled_tokens,
                self.sampler.penalties_state.output_bin_counts, output.sampled_token_ids, output.num_sampled,
                output.num_rejected, batch.query_start_loc, self.state.all_token_ids.gpu, self.state.total_len.gpu,
            )  # fmt: skip
            for text, tokens in zip(self.texts.values(), emitted(output), strict=True):
                text += tokens
        return output

    def batch(self, drafts):
        def tensor(values, dtype=torch.int32):
            return torch.tensor(np.asarray(values), dtype=dtype, device=self.device)

        texts, widths = list(self.texts.values()), [len(row) + 1 for row in drafts]
        slots = np.array([self.state.req_id_to_index[name] for name in self.texts], np.int64)
        starts, local = np.cumsum([0, *widths], dtype=np.int32), np.concatenate([np.arange(n) for n in widths])
        lengths = np.array([len(text) for text in texts])
        dummy = InputBatch.make_dummy(len(texts), len(local), InputBuffers(len(texts), len(local), self.device))
        return dataclasses.replace(
            dummy, req_ids=list(self.texts), idx_mapping=tensor(slots, torch.int64), idx_mapping_np=slots,
            expanded_idx_mapping=tensor(slots.repeat(widths), torch.int64), expanded_local_pos=tensor(local),
            cu_num_logits=tensor(starts), cu_num_logits_np=starts, query_start_loc=tensor(starts),
            logits_indices=tensor(range(len(local)), torch.int64),
            positions=tensor(lengths.repeat(widths) - 1 + local, torch.int64),
            input_ids=tensor([token for text, row in zip(texts, drafts, strict=True) for token in (text[-1], *row)]),
            seq_lens=tensor(lengths + widths - 1), seq_lens_cpu_upper_bound=tensor(lengths + widths - 1).cpu(),
        )  # fmt: skip


def emitted(output):
    rows = zip(output.sampled_token_ids.tolist(), output.num_sampled.tolist(), strict=True)
    return [tokens[:count] for tokens, count in rows]
