"""Translating sentences in their documents.

Where a context has translations, they are drafts, made without context. So all sentences are still searched in
parallel, and a sentence's translation depends only on the few before it, wherever its input was cut into batches.
"""

from collections.abc import Sequence
from dataclasses import replace

from manyheads.config.decode import DecodeConfig
from manyheads.data.context import Earlier, earlier_of
from manyheads.decoding.ensemble import Ensemble


def earlier_sentences(
    model: Ensemble, sources: Sequence[str], documents: Sequence[int], decode: DecodeConfig, first: int = 0
) -> list[Earlier]:
    """Return the context of each source from the index `first` on. Every rank must call this.

    The sources have their prefixes and tags, and `documents` has the number of each one's document.
    """
    texts = [model.divided_at_prefix(source)[1] for source in sources]
    to_draft = earlier_of(model.context, texts, sources, documents)[first:]  # with whole sources for translations
    drafts = {source: "" for earlier in to_draft for _, source in earlier}
    if model.context.has_targets:
        alone = replace(model, is_quiet=True, owners=None, earlier=None)
        translations = alone.translate(list(drafts), decode.searching(decode.beam))
        drafts = {source: best.text for source, (best,) in zip(drafts, translations, strict=True)}
    return [tuple((text, drafts[source]) for text, source in earlier) for earlier in to_draft]


def in_documents(
    model: Ensemble, sources: Sequence[str], documents: Sequence[int], decode: DecodeConfig, first: int = 0
) -> Ensemble:
    """Return a copy of the model that translates the sources from the index `first` on, each with its context."""
    if not (model.context.tokens and documents):
        return model
    return replace(model, earlier=earlier_sentences(model, sources, documents, decode, first))
