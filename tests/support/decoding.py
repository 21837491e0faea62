"""Sampling from a small model, and what the reference gives with no cache."""

import torch

from manyheads.config.decode import DecodeConfig
from manyheads.data.examples import Sentences
from manyheads.data.tokenizers.base import BOS, PAD, UNK
from manyheads.decoding.sampling import sample
from manyheads.decoding.search import Writer
from manyheads.model.inference import Decoding
from support import reference
from support.toy import inference


def writer(model, sources):
    return Writer([Decoding(inference(model), Sentences.from_ids(sources))], [PAD, UNK, BOS])


def uncached(weights, model, source, target):
    return reference.logits(weights, model.config, source, target).detach().log_softmax(-1)


def sampled(model, sources, limits, count, **settings):
    return sample(
        writer(model, sources), limits, range(len(sources)), count, DecodeConfig(**settings), torch.device("cpu")
    )
