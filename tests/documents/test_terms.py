"""A glossary: reading it, finding its terms, and getting them into translations."""

from pathlib import Path

import pytest
from support.word_model import real_text, translated, word_by_word

from manyheads import UserError
from manyheads.documents.glossary import Glossary
from manyheads.documents.glossary_files import glossary_of

pytestmark = pytest.mark.quick

EN_DE = ("en", "de")
TERMS = {"IT": "EDV", "file": "Akte", "red file": "Rotakte", "Writer": "Writer", "driver's license": "Fahrausweis"}
TBX = """<?xml version="1.0"?><martif type="TBX" xml:lang="en"><text><body>
<termEntry><langSet xml:lang="fr"><tig><term>chien</term></tig></langSet>
  <langSet xml:lang="en-US"><tig><term>dog</term></tig></langSet>
  <langSet xml:lang="de-DE">
    <tig><term>Köter</term><termNote type="administrativeStatus">deprecatedTerm-admn-sts</termNote></tig>
    <tig><term>Rüde</term></tig></langSet></termEntry>
<termEntry><langSet xml:lang="en"><ntig><termGrp><term>cat</term></termGrp></ntig></langSet>
  <langSet xml:lang="de"><ntig><termGrp><term>Katze</term></termGrp></ntig></langSet></termEntry>
<termEntry><langSet xml:lang="en"><tig><term>alone</term></tig></langSet></termEntry>
</body></text></martif>"""


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("It rains, and it is cold in the IT room.", ["IT"]),
        ("DO NOT TURN IT OFF", []),
        ("Files, a red file, a profile and filet", ["Files", "red file"]),
        ("The writer uses Writer.", ["Writer"]),
        ("Show your driver\u2019s license.", ["driver\u2019s license"]),
    ],
)
def test_a_term_is_found_as_whole_words_with_the_capitals_that_matter(source, found):
    assert [source[use.start : use.stop] for use in Glossary(TERMS, EN_DE).uses(source)] == found


def test_terms_are_found_in_other_forms_and_in_scripts_without_spaces():
    assert len(Glossary({"Tabelle": "table"}, ("de", "en")).uses("In den Tabellen")) == 1
    assert len(Glossary({"神社": "shrine"}, ("ja", "en")).uses("この神社は古い")) == 1


@pytest.mark.parametrize(("translation", "is_met"), [("im Rathaus", False), ("der Rat", True), ("des Rates", True)])
def test_a_translation_honours_a_term_as_a_whole_word_in_any_form(translation, is_met):
    glossary = Glossary({"board": "Rat"}, EN_DE)
    assert (not glossary.unmet(glossary.uses("The board"), translation)) == is_met


def test_a_term_is_forced_only_where_the_model_misses_it():
    terms = {"dog": "Rüde", "red dog": "Rothund", "cat": "Katze", "save": "speichern"}
    result = translated("The <b>red dog</b>, the dogs, the dogma", terms=terms)
    assert (result.text, result.faults) == ("der <b>Rothund</b>, der Rüde, der dogma", [])
    assert translated("Save /etc/dog/config and {dog}.", terms=terms).text == "Speichern /etc/dog/config and {dog}."
    translator = real_text(terms=terms)
    assert translator.translate_lines(["The cat runs"], None)[0].text == "der Katze rennt"
    assert translator.model.given == ["The cat runs"]


def test_a_term_that_the_model_will_not_copy_takes_the_place_of_a_stand_in():
    result = translated("The dog runs", lambda text, _: word_by_word(text.replace("Rüde", "dog")), {"dog": "Rüde"})
    assert (result.text, result.faults) == ("der Rüde rennt", [])


def test_a_term_that_the_model_will_not_place_is_put_in_by_the_alignment_and_the_line_is_marked():
    result = translated("The dog runs", lambda *_: "der Hund rennt", {"dog": "Rüde"})
    assert (result.text, result.faults) == ("der Rüde rennt", ["terms"])


def test_a_model_that_was_trained_with_terms_is_shown_them_and_may_inflect_them():
    translator = real_text(lambda *_: "des Rüden", {"dog": "Rüde"}, marks_terms=True)
    assert translator.translate_lines(["Of the dog"], None)[0].text == "des Rüden"
    assert translator.model.given == ["Of the dog || Rüde"]


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("terms.tsv", "dog\tRüde\n\ncat\tKatze\n", None),
        ("terms.csv", "\ufeffGerman;English\r\nRüde;dog\r\n;\r\nKatze;cat\r\n", None),
        ("terms.csv", "Term,Translation,Notes\ndog,Rüde,\ncat,Katze,informal\n", None),
        ("terms.csv", "Id,Ours,Theirs\n1,Rüde,dog\n2,Katze,cat\n", ("Theirs", "Ours")),
        ("terms.tbx", TBX, None),
        ("terms.xml", TBX.replace("termEntry", "conceptEntry").replace("langSet", "langSec"), None),
    ],
)
def test_a_glossary_is_read_as_people_save_it(name, text, columns):
    Path(name).write_bytes(text.encode())
    assert repr(glossary_of(name, EN_DE, columns)) == repr(Glossary({"dog": "Rüde", "cat": "Katze"}, EN_DE))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("terms.tsv", "dog\tHund\ndog\tRüde\n", "both 'Hund' and 'Rüde'"),
        ("terms.tsv", "dog\tHund\ncat\t\n", "'cat' has no counterpart"),
        ("terms.csv", "Id,Ours,Theirs\n1,Rüde,dog\n", "--glossary-columns"),
        ("terms.tbx", TBX.replace('lang="de', 'lang="nl'), "Its languages are fr, en-US, nl-DE"),
    ],
)
def test_a_glossary_that_is_unclear_is_refused(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(UserError, match=message):
        glossary_of(name, EN_DE)
