"""How many of a glossary's terms are honoured, and BLEU with and without it. The terms come from the references.

python benchmarks/terms.py MODEL SOURCES REFERENCES TRAINING_SOURCES TRAINING_TARGETS [SENTENCES]

eflomal aligns the test pairs together with the training pairs. A term is a rare source word that is always linked, in
both directions, to one and the same other word of the references.
"""

import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from itertools import islice
from pathlib import Path

import regex
import sacrebleu
from nltk.stem.snowball import SnowballStemmer
from peer_runner import python_of

import manyheads
from manyheads.data.corpora.text import read_lines
from manyheads.data.links import links_in

MOST_FREQUENT = 50  # times in the training pairs
TRAINING_PAIRS = 60_000
STEMMERS = {"de": "german", "en": "english", "fr": "french"}


def words_of(text: str) -> list[str]:
    return regex.findall(r"\w+|[^\w\s]", text)


def links_of(sides: list[list[str]]) -> list[set]:
    """Return the links of each pair on which both of eflomal's directions agree."""
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, name) for name in ("source", "target", "forward", "reverse")]
        for path, lines in zip(paths, sides, strict=False):
            path.write_text("".join(f"{' '.join(words_of(line.lower())) or '.'}\n" for line in lines))
        subprocess.run([python_of("eflomal"), Path(__file__).parent / "peers" / "eflomal_links.py", *paths], check=True)
        forward, reverse = ([set(links_in(line)) for line in read_lines(path)] for path in paths[2:])
    return list(map(set.intersection, forward, reverse))


def glossary_of(sources: list[str], references: list[str], training: list[list[str]]) -> dict[str, str]:
    frequencies = Counter(word for line in training[0] for word in words_of(line.lower()))
    links = links_of([sources + training[0], references + training[1]])
    translations = defaultdict(set)
    for source, reference, of_pair in zip(sources, references, links, strict=False):
        linked = {one: words_of(reference)[other] for one, other in of_pair}
        for index, word in enumerate(words_of(source)):
            translations[word].add(linked.get(index, ""))
    return {
        word: translation
        for word, (translation, *others) in translations.items()
        if not others
        and word.isalpha()
        and translation.isalpha()
        and len(translation) > 3
        and word.lower() != translation.lower()
        and frequencies[word.lower()] <= MOST_FREQUENT
    }


def main(model: str, paths: list[str], count: int) -> None:
    sources, references = (list(islice(read_lines(Path(path)), count)) for path in paths[:2])
    training = [list(islice(read_lines(Path(path)), TRAINING_PAIRS)) for path in paths[2:]]
    glossary = glossary_of(sources, references, training)
    wanted = [[glossary[word] for word in words_of(source) if word in glossary] for source in sources]
    total = sum(map(len, wanted))
    print(f"{len(glossary)} terms, used {total} times in {sum(map(bool, wanted))} of {len(sources)} sentences")

    translator = manyheads.load(model)
    stem = SnowballStemmer(STEMMERS[translator.languages()[1]]).stem
    for name, terms in (("without", None), ("with the glossary", glossary)):
        translations = translator.translate(sources, glossary=terms)
        shares = []
        for form in (str.lower, stem):
            written = [set(map(form, words_of(line))) for line in translations]
            honoured = sum(form(term) in words for some, words in zip(wanted, written, strict=True) for term in some)
            shares.append(honoured / total)
        bleu = sacrebleu.corpus_bleu(translations, [references], force=True).score
        print(f"{name:<20}BLEU {bleu:.2f}, terms {shares[1]:.1%} in any form and {shares[0]:.1%} in the reference's")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:6], int(sys.argv[6]) if sys.argv[6:] else 1000)
