"""Classes as a user would write them, for the seams that `examples/` does not show, and for what can go wrong."""

import copy
import json
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn

import manyheads
from manyheads.interop.families.t5 import T5


class PlainAttention(manyheads.Attention):
    """Nothing but torch: its own initialisation, a scalar, a random constant, and functional dropout."""

    def __init__(self, site, settings):
        super().__init__(site, settings)
        width = site.config.d_model
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        nn.init.orthogonal_(self.qkv.weight)
        self.temperature = nn.Parameter(torch.tensor(0.75))
        self.register_buffer("signs", torch.randn(width).sign())

    def forward(self, x, tokens, sdpa):
        queries, keys, values = self.qkv(x * self.signs).unflatten(1, (3, self.site.config.heads, -1)).unbind(1)
        return self.out(F.dropout(sdpa(queries * self.temperature, keys, values), 0.1, self.training).flatten(1))


class PlainFeedForward(manyheads.FeedForward):
    """With a loss term, a matrix that is used twice, a frozen one, and a split one."""

    class Settings(manyheads.Settings):
        weight: float = 0.5
        dropout: float = 0.2

    def __init__(self, site, settings):
        super().__init__(site, settings)
        width = site.config.d_model
        self.body = nn.Sequential(
            nn.Linear(width, width), nn.Tanh(), nn.Dropout(settings.dropout), nn.Linear(width, width)
        )
        self.body[3].weight = self.body[0].weight
        self.fixed = nn.Linear(width, width, bias=False).requires_grad_(False)
        self.up, self.down = site.column_parallel(width, 16), site.row_parallel(16, width)

    def forward(self, x, tokens):
        y = self.body(x) + self.fixed(x) + self.down(self.up(x).tanh())
        tokens.add_loss("energy", y.float().square().mean(1), self.settings.weight)
        return y


class Alibi(manyheads.Attention):
    """With one head of keys and values for all the heads of queries, and in another type."""

    def __init__(self, site, settings):
        super().__init__(site, settings)
        self.q, self.kv = nn.Linear(12, 12), nn.Linear(12, 8)

    def forward(self, x, tokens, sdpa):
        bias = torch.stack([-slope * sdpa.distances().abs() for slope in (0.5, 0.25, 0.125)])
        keys, values = self.kv(x)[:, None].double().chunk(2, -1)
        return sdpa(self.q(x).unflatten(1, (3, 4)), keys, values, bias=bias).flatten(1).double()


class WithoutHeads(manyheads.Attention):
    def forward(self, x, tokens, sdpa):
        return sdpa(x, x, x)


class Adapted(manyheads.Dense):
    """It reads a weight of ours, freezes one, and rounds its gradients otherwise on each rank, as a GPU may."""

    def __init__(self, site, settings):
        super().__init__(site, settings)
        self.up.requires_grad_(False)
        self.adapter = nn.Linear(site.config.d_model, site.config.d_model)

    def forward(self, x, tokens):
        extra = self.adapter(x).to(self.up.weight.dtype)
        if extra.requires_grad:
            extra.register_hook(lambda gradient: gradient * (1 + 1e-3 * self.site.group.rank))
        return super().forward(x, tokens) + extra


class Copied(manyheads.FeedForward):
    def __init__(self, site, settings):
        super().__init__(site, settings)
        self.expert = copy.deepcopy(site.column_parallel(4, 4))


class Typed(manyheads.Loss):
    class Settings(manyheads.Settings):
        order: Literal[1, 2] = 2
        sizes: list = [1, 0.5, True]
        version: str = "1.10"


class OwnBetas(manyheads.Optimizer):
    class Settings(manyheads.Settings):
        betas: tuple[float, float] = (0.9, 0.99)


class Traceable(manyheads.Dense, compiles=True):
    def forward(self, x, tokens):
        y = super().forward(x, tokens)
        tokens.add_loss("energy", y.float().square().mean(1), 0.5)
        return y


class Noisy(manyheads.Dense):
    def forward(self, x, tokens):
        return super().forward(x + 0.1 * torch.randn_like(x) if self.training else x, tokens)


class WithBatchNorm(manyheads.FeedForward):
    def __init__(self, site, settings):
        super().__init__(site, settings)
        self.norm = nn.BatchNorm1d(site.config.d_model)

    def forward(self, x, tokens):
        return self.norm(x)


class WithAMean(manyheads.Dense):
    def forward(self, x, tokens):
        tokens.add_loss("energy", x.square().mean())
        return x


class WritesToASplitWeight(manyheads.Dense):
    def __init__(self, site, settings):
        super().__init__(site, settings)
        nn.init.zeros_(self.down.weight)


class Sgd(manyheads.Optimizer):
    def step(self, weights, gradient, state, lr, weight_decay, count):
        weights -= lr * gradient


class Words(manyheads.Tokenizer):
    @classmethod
    def learn(cls, sentences, vocab_size, tags, keeps_spacing, settings):
        return json.dumps(["", "", "", "", *sorted({word for text in sentences for word in text.split()})]).encode()

    def __init__(self, path, keeps_spacing, settings):
        super().__init__(path, keeps_spacing, settings)
        self.words = json.loads(path.read_bytes())
        self.ids = {word: id_ for id_, word in enumerate(self.words)}

    def __len__(self):
        return len(self.words)

    def encode(self, texts):
        return [[self.ids.get(word, 1) for word in text.split()] for text in texts]

    def decode(self, ids):
        return " ".join(self.words[id_] for id_ in ids)


class LengthGap(manyheads.Metric):
    scores = lower_is_better = ("length_gap",)

    def __call__(self, answers, references):
        return {"length_gap": abs(len("".join(answers)) - len("".join(references[0])))}


class RenamedT5(T5):
    model_types = {"t5": "T5", "my_t5": "T5"}

    def model_from_hf(self, theirs):
        return super().model_from_hf(theirs | {"model_type": "t5"})

    def model_to_hf(self, model, head, ids):
        return super().model_to_hf(model, head, ids) | {"made_by": "my family"}


class Capturable(manyheads.Dense, captures=True):
    """It keeps its promise, and adds a term whose gradient needs the loss scale."""

    def forward(self, x, tokens):
        y = super().forward(x, tokens)
        tokens.add_loss("size", y.float().square().mean(1), weight=0.5)
        return y


class ReadsTheHost(manyheads.Dense, captures=True):
    """It breaks its promise: a graph would keep the number that it reads."""

    def forward(self, x, tokens):
        return super().forward(x, tokens) * (1 + int(tokens.sentences.tokens[:4].sum()) % 101 / 50)
