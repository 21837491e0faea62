"""Small models with random weights, and their examples as plain lists."""

import numpy as np
import torch

from manyheads.backends.generic import GENERIC
from manyheads.checkpoint.model_folder import ModelCard
from manyheads.checkpoint.tensors import WEIGHTS, TensorShard, write_index, write_tensor_shards
from manyheads.config.resolved import ModelSpec
from manyheads.data.examples import Examples
from manyheads.data.loader.stream import MicroBatch
from manyheads.data.tokenizers.sentence_piece import SentencePiece
from manyheads.files import sha256_of_file
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.batch import Batch
from manyheads.model.inference import Inference
from manyheads.model.transformer import Transformer
from manyheads.parallel.grid import Grid
from manyheads.parallel.parameters import materialize

CPU = torch.device("cpu")
ATTENTION = AttentionBuilder(GENERIC, torch.float64)


def random_model(vocab_size=29, seed=0, backend=GENERIC, **options):
    """A model in fp64, and a copy of its weights for the reference."""
    shape = {"encoder_layers": 2, "decoder_layers": 2, "d_model": 12, "d_ff": 20, "heads": 3, "max_positions": 40}
    model = materialize(Transformer(ModelSpec(**shape | options), vocab_size, backend=backend), CPU, torch.float64)
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.placement.shape, generator=generator, dtype=torch.float64) * 0.3
        values *= 0.01 if name.endswith("router.bias") else 1  # or every token would have the same experts
        parameter.data.view(-1)[: values.numel()] = values.flatten()
        weights[name] = values.requires_grad_()
    return model, weights


def smoothed(smoothing, z_loss=0):
    return lambda output: output.cross_entropy(smoothing, z_loss)


def inference(model):
    return Inference(model, Grid(), ATTENTION)


def random_pairs(count, vocab_size=29, seed=0, longest=11):
    rng = np.random.default_rng(seed)
    return [tuple(rng.integers(4, vocab_size, rng.integers(1, longest)).tolist() for _ in "st") for _ in range(count)]


def as_pairs(examples):
    sides = (
        [ids[:-1].tolist() for ids in np.split(side.tokens, side.starts[1:])]
        for side in (examples.source, examples.target)
    )
    return list(zip(*sides, strict=True))


def write_random_model(folder, tokenizer, task="translation", **options):
    """A model folder whose every weight, biases and norms included, is random."""
    model, weights = random_model(len(SentencePiece(tokenizer)), **{"d_model": 24, "max_positions": 80} | options)
    folder.mkdir()
    pieces = (
        TensorShard(name, values.shape, 0, values.detach().float().numpy().ravel()) for name, values in weights.items()
    )
    write_index(folder, WEIGHTS, [write_tensor_shards(folder, WEIGHTS, 0, pieces)])
    ModelCard(
        task=task,
        labels=[f"label-{n}" for n in range(model.config.labels)],
        model=model.config,
        decode={},
        vocab_size=model.vocab_size,
        tokenizer_sha256=sha256_of_file(tokenizer),
        source_lang="en",
        target_lang="de",
        steps=[],
        trained_to=0,
    ).write_with_tokenizer(folder, tokenizer.read_bytes())


def batch_of(pairs, attention=ATTENTION, offsets=(0, 0), **options):
    return Batch.of(MicroBatch(Examples.from_ids(*zip(*pairs, strict=True)), *offsets), attention, **options)


LARGE_OPTIONS = {"norm": "pre", "norm_type": "rms", "qk_norm": True, "activation": "swiglu", "positions": "rotary"}
