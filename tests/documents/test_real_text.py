"""Lines with several sentences, markup and terms, through models that misbehave in known ways."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from manyheads.documents.lines import RealText

from manyheads import UserError
from manyheads.config.decode import DecodeConfig
from manyheads.decoding.ensemble import Translation
from manyheads.documents.glossary import Glossary

pytestmark = pytest.mark.quick


WORDS = {"the": "der", "red": "rote", "dog": "Hund", "runs": "rennt", "see": "siehe", "cat": "Katze", "today": "heute"}
COPIED = [
    "https://example.org/a?b=1&c=d.html",
    "www.x.de",
    "a.b@c.org",
    "{name}",
    "{{ n }}",
    "%s",
    "%1$d",
    "${x}",
    "`a b`",
]
TAGS = ["<b>", "</b>", '<a href="x. Y">', "</a>", "<br/>", "<1>"]


def word_by_word(text, _=None):
    return re.sub(r"[A-Za-z]+", lambda word: WORDS.get(word[0].lower(), word[0]), text)


@dataclass
class Model:
    answer: object
    is_quiet: bool = False
    owners: object = None
    given: list = field(default_factory=list)
    tokenizer = SimpleNamespace(tags=["<2de>"], added_tokens={"<ORG>": 9})

    def translate(self, texts, decode, *_):
        self.given += filter(None, texts)
        return [[Translation(self.answer(text, decode) if text else "", 0.0)] for text in texts]


def translated(line, answer=word_by_word, terms=None, prefix=None):
    model = Model(answer)
    return RealText(model, DecodeConfig(), "en", Glossary(terms or {})).translate([line], prefix)[0], model.given


def test_each_sentence_goes_by_itself_with_the_lines_prefix_and_tag():
    _, sources = translated("<2de> Mr. Smith paid $3.50 at <ORG>.  Did he? Yes!", prefix="Go:")
    assert sources == [f"Go: <2de> {text}" for text in ("Mr. Smith paid $3.50 at <ORG>.", "Did he?", "Yes!")]
    assert translated("  ") == ("", [])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("See https://a.org/The.dog. The dog runs.", "siehe https://a.org/The.dog. der Hund rennt."),
        ("<p>The <b>red dog</b> runs.</p><p>See {cat}.</p>", "<p>der <b>rote Hund</b> rennt.</p> <p>siehe {cat}.</p>"),
        ("See <a href='u'>%s</a> today", "siehe <a href='u'>%s</a> heute"),
        ("The X1 dog %d, 5% runs", "der X1 Hund %d, 5% rennt"),
        ("<br/>", "<br/>"),
        ("{only}", "{only}"),
    ],
)
def test_markup_comes_through_in_its_place(line, expected):
    assert translated(line)[0] == expected


def test_tags_follow_their_words_when_the_order_changes():
    assert translated("<i>Today</i> the dog runs", lambda text, _: " ".join(word_by_word(text).split()[::-1]))[0] == (
        "rennt Hund der <i>heute</i>"
    )


@given(
    st.lists(st.sampled_from([*WORDS, *COPIED, *TAGS, ".", "The"]), max_size=12),
    st.sampled_from(
        [word_by_word, lambda *_: "nichts", lambda *_: "", lambda text, _: f"{text} {text}", lambda t, _: t[::-1]]
    ),
)
def test_no_model_can_lose_or_double_any_markup(words, answer):
    found, _ = translated(" ".join(words), answer)
    for each in COPIED:
        assert found.count(each) == words.count(each)
    assert re.findall("<[^>]*>", found) == [word for word in words if word in TAGS]
    assert not re.search(r"X\d|\dX", found)


def test_a_term_is_forced_only_where_the_model_misses_it():
    terms = {"dog": "Rüde", "Red Dog": "Rothund", "cat": "Katze"}
    assert (
        translated("The <b>red dog</b>, the DOG, the dogma", terms=terms)[0]
        == "der <b>Rothund</b>, der Rüde, der dogma"
    )
    assert translated("The cat runs", terms=terms) == ("der Katze rennt", ["The cat runs"])


@pytest.mark.parametrize(
    "text", ["dog\tRüde\n\ncat\tKatze\n", "\ufeffGerman;English\r\nRüde;dog\r\n;\r\nKatze;cat\r\n"]
)
def test_a_glossary_is_read_as_people_save_it(text):
    path = Path("terms.tsv" if "\t" in text else "terms.csv")
    path.write_bytes(text.encode())
    assert repr(Glossary.of(path, ("en", "de"))) == repr(Glossary({"dog": "Rüde", "cat": "Katze"}))


def test_a_term_with_two_translations_is_refused():
    Path("terms.tsv").write_text("dog\tHund\nDog\tRüde\n")
    with pytest.raises(UserError, match="both 'Hund' and 'Rüde'"):
        Glossary.of("terms.tsv", ("en", "de"))


def test_a_loop_is_translated_again_unless_the_source_has_one():
    def looping(_, decode):
        return "Er rennt." if decode.no_repeat_ngram else "Er rennt und rennt und rennt und rennt und rennt"

    assert translated("He runs.", looping)[0] == "Er rennt."
    assert translated("He runs and runs and runs and runs and runs", looping)[0].count("und") == 4
