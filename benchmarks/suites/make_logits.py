"""Writes real next-token logits from a language model, in bfloat16 as engines hold them. Needs transformers.

python -m benchmarks make_logits --out=jsampler/data/logits.npz --rows=6   # The bundled rows.
python -m benchmarks make_logits --out=real.npz --rows=64                   # For `cliffs --real_logits`.
"""

from __future__ import annotations

import numpy as np
from absl import flags

from benchmarks import reporting

_MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A causal language model.")
_ROWS = flags.DEFINE_integer("rows", 6, "How many rows to write.", lower_bound=1)
_OUT = flags.DEFINE_string("out", None, "The .npz file to write.", required=True)

PROMPTS = (
    "The capital of France is",
    "Once upon a time, there was a",
    "def fibonacci(n):\n    return",
    "My favourite thing about winter is the",
    "In a shocking finding, scientists discovered",
    "She opened the door and saw",
)


def main(_: list[str]) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL.value)
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL.value, dtype=torch.float32)
    torch.manual_seed(0)
    texts = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS]
    rows, prompts = [], []
    for row in reporting.progress(range(_ROWS.value), "rows"):
        # Rows past the prompts continue them with sampled tokens.
        text = texts[row % len(texts)]
        with torch.no_grad():
            logits = model(text).logits[0, -1]
        rows.append(logits.bfloat16().view(torch.int16).numpy().view(np.uint16))
        prompts.append(tokenizer.decode(text[0]))
        texts[row % len(texts)] = torch.cat([text, torch.multinomial(logits.softmax(0), 1)[None]], 1)
    np.savez_compressed(_OUT.value, bfloat16_bits=np.stack(rows), prompts=np.array(prompts), model=_MODEL.value)
    reporting.report([{"wrote": _OUT.value, "rows": len(rows), "V": len(rows[0])}])
