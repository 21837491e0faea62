"""Where a line is divided, and what is done about a sentence that comes out wrong."""

import pytest
from support.word_model import real_text, sentences_of, translated, unchanged

from manyheads.documents.faults import has_other_numbers

pytestmark = pytest.mark.quick


def test_each_sentence_goes_by_itself_with_the_lines_prefix_and_tag():
    sources = sentences_of("<2de> Mr. Smith paid $3.50 at <ORG>.  Did he? Yes!", prefix="Go:")
    assert sources == [f"Go: <2de> {text}" for text in ("Mr. Smith paid $3.50 at <ORG>.", "Did he?", "Yes!")]
    assert sentences_of("  ") == []


@pytest.mark.parametrize(
    ("lang", "sentences"),
    [
        ("hr", ["Most je izgrađen 1998. godine."]),
        ("hr", ["Škola počinje 5. rujna.", "Stanujem na 3. katu."]),
        ("et", ["Ta sündis 24. veebruaril 1918. aastal."]),
        ("de", ["Am 3. Oktober kommt Karl IV. Maier."]),
        ("de", ["Das war 1998.", "Dann kam er."]),
        ("en", ["Dr. Smith, e.g. No. 5, arrived at 5 p.m. on Jan. 3.", "He met Mr. Jones in the U.S. and left."]),
        ("en", ["See Fig. 3 and Sec. 2.1 for details, i.e. the table on p. 12."]),
        ("en", ["The max. size is approx. 5 MB."]),
        ("zh", ["他来了。", "我走了。"]),
    ],
)
def test_a_line_is_divided_only_where_a_sentence_surely_ends(lang, sentences):
    assert sentences_of(("" if lang == "zh" else " ").join(sentences), lang) == sentences


def test_sentences_get_the_spaces_that_their_new_language_has():
    assert translated("他来了。我走了。", lambda *_: "He came.", languages=("zh", "en")).text == "He came. He came."
    assert translated("He came. I left.", lambda *_: "他来了。").text == "他来了。他来了。"


def test_a_sentence_too_long_for_the_model_goes_in_parts_and_keeps_its_tags():
    translator = real_text()
    (line,) = translator.translate_lines(["The <b>" + "red dog " * 500 + "runs</b> today"], None)
    assert line.text == "der <b>" + "rote Hund " * 500 + "rennt</b> heute"
    assert max(len(source.split()) for source in translator.model.given) <= 200


def test_a_loop_is_translated_again_unless_the_source_has_one():
    def looping(_, decode):
        return "Er rennt." if decode.no_repeat_ngram else "Er rennt und rennt und rennt und rennt und rennt"

    assert translated("He runs.", looping).text == "Er rennt."
    assert translated("He runs and runs and runs and runs and runs", looping).text.count("und") == 4


@pytest.mark.parametrize(
    ("line", "answer", "faults"),
    [
        ("The dog has 25 cats.", "Der Hund hat 25 Katzen.", []),
        ("The dog has 25 cats.", "Der Hund hat 52 Katzen.", ["numbers"]),
        ("The dog has {n} cats.", "Der Hund hat Katzen.", ["placeholders"]),
        ("The dog has cats.", "The dog has cats.", ["untranslated"]),
        ("The dog has cats.", "", ["untranslated"]),
        ("OK", "OK", []),
    ],
)
def test_what_went_wrong_is_named(line, answer, faults):
    result = translated(line, lambda *_: answer)
    assert result.faults == result.details[0].faults == faults
    assert result.text


@pytest.mark.parametrize(
    ("source", "translation", "differs"),
    [
        ("It costs 1,234.50.", "Es kostet 1.234,50.", False),
        ("Some 10,000 came.", "Etwa 10 000 kamen.", False),
        ("He has twelve.", "Er hat 12.", False),
        ("In 1998.", "Im Jahr 1989.", True),
        ("He has many.", "Er hat 300.", True),
    ],
)
def test_a_number_is_the_same_in_any_format(source, translation, differs):
    assert has_other_numbers(source, translation) == differs


def test_the_details_number_the_words_of_all_of_a_lines_sentences():
    (details,) = translated("See <b>{name}</b>. The dog runs.").details
    assert details.source_words == ["See", "{name}", ".", "The", "dog", "runs", "."]
    assert details.words == ["siehe", "{name}", ".", "der", "Hund", "rennt", "."]
    assert details.alignment == [(index, index) for index in range(7)]
    assert details.word_scores == [-0.5] * 7
    assert translated("", unchanged).details[0].words == []
