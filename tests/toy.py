"""Small models with random weights, and their examples as plain lists."""

import numpy as np
import torch

from manyheads.config.schema import ModelConfig
from manyheads.model.inference import Inference
from manyheads.model.spans import SpanBuilder
from manyheads.model.transformer import Transformer
from manyheads.parallel.grid import Grid

SPANS = SpanBuilder(torch.device("cpu"), torch.float64)


def random_model(vocab_size=29, seed=0, **options):
    """A model in fp64, and a copy of its weights for the reference."""
    shape = {"encoder_layers": 2, "decoder_layers": 2, "d_model": 12, "d_ff": 20, "heads": 3, "max_positions": 40}
    model = Transformer(ModelConfig(**shape | options), vocab_size).double()
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.placement.shape, generator=generator, dtype=torch.float64) * 0.3
        parameter.data[: len(values)] = values
        weights[name] = values.requires_grad_()
    return model, weights


def inference(model):
    return Inference(model, Grid(), SPANS)


def random_pairs(count, vocab_size=29, seed=0, longest=11):
    rng = np.random.default_rng(seed)
    return [tuple(rng.integers(4, vocab_size, rng.integers(1, longest)).tolist() for _ in "st") for _ in range(count)]


def as_pairs(examples):
    sides = (
        [ids[:-1].tolist() for ids in np.split(side.tokens, side.starts[1:])]
        for side in (examples.source, examples.target)
    )
    return list(zip(*sides, strict=True))
