"""The behaviour rules in NumPy float64, one row at a time and by sorting. It shares no code with the library."""

import collections
import dataclasses

import numpy as np

SAMPLE, DRAFT, ACCEPT, RECOVER, REDRAW = 1, 2, 3, 4, 5
TINY = np.finfo(np.float32).tiny
LOWEST = [-65504.0, -(2 - 2.0**-7) * 2.0**127, -(2 - 2.0**-23) * 2.0**127]  # Of float16, bfloat16 and float32.


def threefry(key, x0, x1):
    mask = np.uint64(0xFFFFFFFF)
    ks = [np.uint64(key[0]), np.uint64(key[1]), np.uint64(int(key[0]) ^ int(key[1]) ^ 0x1BD11BDA)]
    x0, x1 = (np.asarray(x0, np.uint64) + ks[0]) & mask, (np.asarray(x1, np.uint64) + ks[1]) & mask
    for turn in range(20):
        r = np.uint64([13, 15, 26, 6, 17, 29, 16, 24][turn % 8])
        x0 = (x0 + x1) & mask
        x1 = (((x1 << r) | (x1 >> (np.uint64(32) - r))) & mask) ^ x0
        if turn % 4 == 3:
            n = turn // 4 + 1
            x0, x1 = (x0 + ks[n % 3]) & mask, (x1 + ks[(n + 1) % 3] + np.uint64(n)) & mask
    return x0, x1


def _uniform(high, low):
    return high / 2.0**32 + (low // 32 * 32 + 16) / 2.0**64


def stream(key, position, purpose=SAMPLE, step=0):
    return threefry(key, purpose * 2**24 + step, position % 2**32)


def noise(key, size, position=0, purpose=SAMPLE, step=0):
    key, ids = stream(key, position, purpose, step), np.arange(size, dtype=np.uint64)
    high, low = threefry(key, ids // 32, 0)
    excess = -np.log1p(-_uniform(*threefry(key, ids, 1)))
    return -np.log1p(-_uniform(high, low)) / 32 + np.where(ids % 32 == low % 32, 0, excess)


@dataclasses.dataclass
class Request:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    prompt: tuple = ()
    output: tuple = ()
    window: int | None = None
    bias: np.ndarray | None = None
    vocab_size: int | None = None
    order: str = "vllm"
    top_n_sigma: float = 0.0
    soft_cap: float = 0.0
    compound_penalty: float = 1.0


class Row:
    """A processed row. `close` says that a filter's boundary is within float32 rounding."""

    def __init__(self, logits, request, mask=None):
        r, self.width = request, len(logits)
        self.size = size = r.vocab_size or len(logits)
        x = np.asarray(logits, np.float64)[:size]
        if 0 < r.soft_cap < np.inf:
            x = np.where(np.isin(x, LOWEST), -np.inf, x)
            x = np.where(np.isfinite(x), r.soft_cap * np.tanh(x / r.soft_cap), x)
        self.counted = x[np.isfinite(x) & ~np.isin(x, LOWEST) & (True if mask is None else mask[:size])]
        self.raw = np.nan_to_num(x, nan=-np.inf, posinf=np.inf, neginf=-np.inf)
        x = x + (0 if r.bias is None else r.bias[:size])
        text = [(t, False) for t in r.prompt if 0 <= t < size] + [(t, True) for t in r.output if 0 <= t < size]
        text = text[-r.window :] if r.window else text
        good = [0 < r.repetition_penalty < np.inf, np.isfinite(r.frequency_penalty), np.isfinite(r.presence_penalty)]
        for token in {t for t, _ in text} if good[0] else ():
            x[token] = x[token] / r.repetition_penalty if x[token] > 0 else x[token] * r.repetition_penalty
        for token, count in collections.Counter(t for t, is_output in text if is_output).items():
            x[token] *= r.compound_penalty ** (-count if x[token] > 0 else count) if r.compound_penalty > 0 else 1
            x[token] -= (r.frequency_penalty * count if good[1] else 0) + (r.presence_penalty if good[2] else 0)
        x = x if mask is None else np.where(mask[:size], x, -np.inf)
        good += [0 <= r.top_n_sigma < np.inf, 0 <= r.soft_cap < np.inf, r.compound_penalty > 0]
        bad = not (all(good) and 0 <= r.temperature < np.inf and 0 <= r.top_p <= 1 and 0 <= r.min_p <= 1)
        non_finite = bool((np.isnan(x) | (x == np.inf)).any())
        self.x = x = np.where(np.isnan(x), -np.inf, np.where(np.abs(x) < TINY, 0, x))
        self.status = non_finite + 2 * bool(x.max() == -np.inf) + 4 * bad
        self.greedy = bad or r.temperature < np.float32(1e-5)
        self.temperature = 1.0 if self.greedy else float(r.temperature)

        self.order = np.lexsort((np.arange(size), -x))
        kept, self.close = self.order[x[self.order] > -np.inf], False
        with np.errstate(invalid="ignore"):
            self.z = np.where(x == -np.inf, -np.inf, np.where(x == x.max(), 0, x - x.max())) / self.temperature
        if self.greedy or x.max() == np.inf:
            kept = kept[:1]
        elif len(kept):
            kept = self._filtered(kept, r)
        self.kept = np.isin(np.arange(self.width), kept)
        self.log_weights = np.where(self.kept, np.pad(self.z, (0, self.width - size)), -np.inf)
        self.probs = np.exp(self.log_weights) / max(np.exp(self.log_weights).sum(), TINY)
        self.processed = np.where(self.kept, np.pad(x, (0, self.width - size)) / self.temperature, -np.inf)

    def _filtered(self, kept, r):
        z = self.z * (self.temperature if r.order == "temperature_last" else 1)

        def min_p(kept):
            if r.min_p == 0:
                return kept
            gaps = z[kept] - np.log(float(r.min_p))
            self.close |= bool(((np.abs(gaps) < 1e-5) & (z[kept] < 0)).any())
            return kept[gaps >= 0]

        def top_k(kept):
            return kept[: r.top_k] if r.top_k > 0 else kept

        def top_p(kept):
            if r.top_p == 1:
                return kept
            weights = np.exp(z[kept])
            gaps = ((np.cumsum(weights) - weights) / weights.sum() - float(r.top_p))[1:]
            self.close |= bool((np.abs(gaps) < 5e-7).any())
            return kept[: 1 + (gaps < 0).sum()]

        if r.top_n_sigma > 0 and self.counted.size:
            x, deviation = self.x[kept], self.counted.std()
            gaps = x - x.max() + r.top_n_sigma * deviation
            self.close |= bool(((np.abs(gaps) < 1e-5 * deviation) & (x < x.max())).any())
            kept = kept[gaps >= 0]
        steps = {"vllm": (min_p, top_k, top_p), "joint": (top_p, top_k, min_p)}.get(r.order, (top_k, top_p, min_p))
        for step in steps:
            kept = step(kept)
        return kept

    def draw(self, key, position=0, purpose=SAMPLE, step=0):
        return int(np.argmax(self.log_weights - np.log(noise(key, self.width, position, purpose, step))))

    def logprobs(self, token, count, mode):
        """Ids, values and rank."""
        x = self.raw if mode.startswith("raw") else self.x
        ids = np.concatenate([[token], np.lexsort((np.arange(self.size), -x))[:count]])
        values = {"raw": x, "sca": x / self.temperature, "pro": self.processed[: self.size]}[mode[:3]]
        rank = int((values >= values[token]).sum())
        if mode.endswith("logprobs") and values.max() == np.inf:
            values = np.where(values == np.inf, 0, -np.inf)
        elif mode.endswith("logprobs") and values.max() > -np.inf:
            values = values - values.max() - np.log(np.exp(values - values.max()).sum())
        return ids, values[ids], rank


def race(weights, key, position, purpose=SAMPLE, step=0):
    return int(np.argmax(np.where(weights > 0, weights, 0) / noise(key, len(weights), position, purpose, step)))


def recover(p, q, key, position, step):
    p, q = np.where(p > 0, p, 0), np.where(q > 0, q, 0)
    return race(p - q if (p > q).any() else p, key, position, RECOVER, step)


def verify(key, position, logits, drafts, draft_probs, request, method, masks=None, biases=None):
    """The emitted tokens, the status and the rows, for the real `drafts` of one request. `biases` are by position."""
    n = len(drafts)
    biases = [request.bias] * (n + 1) if biases is None else biases
    rows = [
        Row(logits[j], dataclasses.replace(request, output=(*request.output, *drafts[:j]), bias=biases[j]),
            None if masks is None else masks[j])
        for j in range(n + 1)
    ]  # fmt: skip
    ids, valid = np.arange(rows[0].width), [0 <= x < rows[0].size for x in drafts]
    q = [(ids == drafts[j]) * 1.0 if draft_probs is None else draft_probs[j].astype(np.float64) for j in range(n)]
    broken = [bool(np.isnan(row[: rows[0].size]).any()) and method != "coupled" for row in q] + [False]
    q = [np.where((row > 0) & (ids < rows[0].size), row, 0) for row in q]
    coins = [_uniform(*stream(key, position, ACCEPT, j)) for j in range(n)]

    def ratio(j):
        if not valid[j] or rows[j].probs[drafts[j]] == 0:
            return 0.0
        return 1.0 if rows[j].greedy else rows[j].probs[drafts[j]] / max(q[j][drafts[j]], 1e-300)

    w = [1.0] * (n + 1)
    if method == "coupled":
        agree = [rows[j].kept.any() and rows[j].draw(key, position + j) == drafts[j] for j in range(n)]
        accepted = [*agree, False].index(False)
    elif method == "token":
        accepted = [*(coins[j] < ratio(j) for j in range(n)), False].index(False)
    else:
        accepted = 0
        for i in range(1, n + 1):
            w[i] = min(1.0, w[i - 1] * ratio(i - 1))
            rest = np.maximum(w[i] * rows[i].probs - q[i], 0).sum() if i < n else None
            if w[i] == 1 or coins[i - 1] < (w[i] if i == n else rest / (rest + 1 - w[i])):
                accepted = i
    row = rows[accepted]
    if accepted == n or method == "coupled" or row.greedy:
        last = row.draw(key, position + accepted)
    else:
        last = recover(w[accepted] * row.probs, q[accepted], key, position, accepted)
    deciding = range(max(accepted + 1, n if method == "block" else 0))
    return [*drafts[:accepted], last], int(np.bitwise_or.reduce([rows[j].status | broken[j] for j in deciding])), rows
