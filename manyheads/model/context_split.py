"""A micro-batch as one rank of a context group has it: see `parallel/context.py`.

The model is the same on every rank. Only its batch knows of the split, so validation and decoding need none.
"""

from dataclasses import replace

import numpy as np

from manyheads.backends.arrays import to_device
from manyheads.model.attention.exchanged import ExchangedAttention
from manyheads.model.batch import Batch, Tokens, places_of_answers
from manyheads.model.losses.base import Loss
from manyheads.parallel.context import Division
from manyheads.parallel.group import Group


def divided(batch: Batch, group: Group) -> Batch:
    """Return this rank's part of a batch that every rank of the group has."""
    if group.size == 1:
        return batch
    if any(0 < count < group.size for count in batch.token_counts):
        # A rank would be left with no tokens. So each does all the work, which counts for a part.
        source, target = (replace(side, share=side.share / group.size) for side in (batch.source, batch.target))
        return replace(_with_loss_repeated(batch, group), source=source, target=target)
    source, target = (_divided_side(side, group) for side in (batch.source, batch.target))
    sources = source.division
    targets = target.division
    batch = replace(
        batch,
        source=source,
        target=target,
        encoder_sdpa={
            window: ExchangedAttention(sdpa, sources, sources) for window, sdpa in batch.encoder_sdpa.items()
        },
        decoder_sdpa={
            window: ExchangedAttention(sdpa, targets, targets) for window, sdpa in batch.decoder_sdpa.items()
        },
        cross_sdpa=batch.cross_sdpa and ExchangedAttention(batch.cross_sdpa, targets, sources),
    )
    return _with_loss_repeated(batch, group) if batch.pooling else _with_labels_divided(batch, group)


def _divided_side(tokens: Tokens, group: Group) -> Tokens:
    return replace(tokens, division=Division.evenly(group, tokens.count)) if tokens.count else tokens


def _with_labels_divided(batch: Batch, group: Group) -> Batch:
    """Give the rank the labels of its own tokens. A loss that needs whole sequences gets all of them on every rank."""
    labels = batch.target.division
    if batch.answers is not None:
        places = places_of_answers(batch.examples)
        before = np.searchsorted(places, np.cumsum([0, *labels.counts]))
        labels = Division(group, tuple(np.diff(before).tolist()))
        own_places = places[labels.own] - batch.target.division.own.start
        batch = replace(batch, answers=to_device(own_places, batch.labels.device))
    if isinstance(batch.loss, Loss) and batch.loss.tokenwise and min(labels.counts):
        return replace(batch, labels=batch.labels[labels.own], own_labels=labels.own)
    return replace(_with_loss_repeated(batch, group), label_division=labels)


def _with_loss_repeated(batch: Batch, group: Group) -> Batch:
    """Return the batch for a loss that each rank of the group computes whole, and that must count once."""
    return replace(batch, loss_share=batch.loss_share / group.size, label_share=batch.label_share / group.size)
