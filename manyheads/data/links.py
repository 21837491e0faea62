"""Given word alignments, for training: links between words as an aligner writes them, and then between tokens."""

from collections.abc import Callable, Sequence
from itertools import accumulate, islice, product

import numpy as np

from manyheads.data.corpora.inputs import Place
from manyheads.data.examples import Examples, Sentences
from manyheads.data.prepare.shuffle import Pair
from manyheads.data.tokenizers.base import Tokenizer
from manyheads.errors import UserError
from manyheads.wording import plural, shortened

LINKS = "links"  # the name of an array that has, for each link, a target token's index and then a source token's

Link = tuple[int, int]  # a source word's index and a target word's


def links_in(text: str) -> list[Link]:
    """Return the links of a line such as `0-0 1-2`, or raise a ValueError."""
    pairs = [link.split("-") for link in text.split()]
    return [(int(source), int(target)) for source, target in pairs]


def as_text(links: Sequence[Link]) -> str:
    """Return links as one line, such as `0-0 1-2`."""
    return " ".join(f"{source}-{target}" for source, target in links)


def checked_links(place: Place, source: str, target: str, text: str) -> str:
    """Return a pair's line of links, or refuse one that is malformed or names a word that the pair lacks."""
    try:
        links = links_in(text)
    except ValueError:
        raise UserError(f"{place}: an alignment is links such as '0-0 1-2', and not {shortened(text)!r}") from None
    source_words = len(source.split())
    target_words = len(target.split())
    for link in links:
        if link[0] >= source_words or link[1] >= target_words:
            raise UserError(
                f"{place}: the link {as_text([link])} is outside a source of {plural(source_words, 'word')} and a "
                f"target of {target_words}. A link is the source's word and then the target's, counted from 0 "
                "between spaces"
            )
    return as_text(links)


def turned_round(text: str) -> str:
    """Return a line of links for the same pair in the other direction."""
    return as_text([(target, source) for source, target in links_in(text)])


def with_token_links(examples: Examples, pairs: Sequence[Pair], prefix: str, tokenizer: Tokenizer) -> Examples:
    """Give each example the links between its tokens. A pair's last further cell has those between its words.

    Each token of a target word is linked to each token of its source words, or else to the source's last token.
    """
    skipped = len(prefix.split())
    sources = [f"{prefix} {pair.source}".split() for pair in pairs]
    targets = [pair.target.split() for pair in pairs]
    source_frame = tokenizer.frame("source")
    target_frame = tokenizer.frame("target")
    source_bounds = _bounds_of_words(sources, tokenizer.encode, len(source_frame.before))
    target_bounds = _bounds_of_words(targets, tokenizer.encode_targets, len(target_frame.before))
    by_example = []
    for pair, source, target, lengths in zip(pairs, source_bounds, target_bounds, examples.lengths, strict=True):
        links = links_in(pair.further[-1]) if pair.further else []
        # A user's tokenizer may have pieces that span words.
        adds_up = [source[-1] + len(source_frame.end), target[-1] + len(target_frame.end)] == lengths.tolist()
        by_example.append(_between_tokens(links, source[skipped:], target) if links and adds_up else [])
    values = np.array([index for links in by_example for link in links for index in link], np.int32)
    counts = np.array([2 * len(links) for links in by_example], np.int64)
    return examples.with_arrays(**{LINKS: Sentences(values, counts)})


def _bounds_of_words(
    sentences: list[list[str]], encode: Callable[[Sequence[str]], list[list[int]]], first: int
) -> list[list[int]]:
    """Return, for each sentence, the index of each word's first token, and lastly that of the token after them."""
    spaced = [f" {word}" if number else word for words in sentences for number, word in enumerate(words)]
    sizes = map(len, encode(spaced))
    return [list(accumulate(islice(sizes, len(words)), initial=first)) for words in sentences]


def _between_tokens(links: list[Link], source_bounds: list[int], target_bounds: list[int]) -> list[tuple[int, int]]:
    """Return the pairs of a target token and a source token that these links between words stand for."""
    pairs: set[tuple[int, int]] = set()
    for source, target in links:
        source_tokens = range(source_bounds[source], source_bounds[source + 1])
        target_tokens = range(target_bounds[target], target_bounds[target + 1])
        pairs.update(product(target_tokens, source_tokens))
    unlinked = set(range(target_bounds[0], target_bounds[-1])) - {target for target, _ in pairs}
    return sorted(pairs | {(target, source_bounds[-1]) for target in unlinked})
