"""PO files and subtitles as corpora, and pairs with marked terms."""

from pathlib import Path

import numpy as np
import pytest

from manyheads import UserError
from manyheads.config.resolved import DataSpec
from manyheads.data.corpora.corpus import Corpus
from manyheads.data.prepare.term_marks import TermSampler

pytestmark = pytest.mark.quick

PO = r"""msgid ""
msgstr "Language: de\nPlural-Forms: nplurals=2; plural=(n != 1);\n"

msgctxt "menu"
msgid "Save the "
"\"file\""
msgstr "Die \"Datei\" sichern"

msgid "%d dog"
msgid_plural "%d dogs"
msgstr[0] "%d Hund"
msgstr[1] "%d Hunde"

#, fuzzy
msgid "Doubtful"
msgstr "Zweifelhaft"

msgid "Undone"
msgstr ""

#~ msgid "Gone"
#~ msgstr "Weg"
"""
SRT = "1\n00:00:01,000 --> 00:00:02,000\n<i>The dog</i>\nruns.\n\n2\n00:00:03,000 --> 00:00:04,000\n2001\n"
VTT = "WEBVTT\n\n00:01.100 --> 00:02.000\n<v Ann>Der Hund &amp; so.\n\nid\n00:03.000 --> 00:04.100\n2001\n"


def rows_of(entry, target_lang="de"):
    data = DataSpec.model_validate({"source_lang": "en", "target_lang": target_lang, "train": [entry]})
    return list(Corpus("data.train", data.train[0], data).rows())


def test_a_po_file_gives_its_finished_translations():
    Path("de.po").write_text(PO)
    expected = [('Save the "file"', 'Die "Datei" sichern'), ("%d dog", "%d Hund"), ("%d dogs", "%d Hunde")]
    assert rows_of({"path": "de.po"}) == expected
    with pytest.raises(UserError, match="de"):
        rows_of({"path": "de.po"}, "fr")


def test_subtitles_pair_only_if_their_cues_agree():
    Path("en.srt").write_text(SRT)
    Path("de.vtt").write_text(VTT)
    entry = {"source": "en.srt", "target": "de.vtt"}
    assert rows_of(entry) == [("The dog runs.", "Der Hund & so."), ("2001", "2001")]
    Path("de.vtt").write_text(VTT.replace("00:03.000 --> 00:04.100", "00:05.000 --> 00:06.000"))
    with pytest.raises(UserError, match=r"en\.srt has a cue from 3 to 4 s \(line 7\) but .*from 5 to 6 s"):
        rows_of(entry)


def test_a_marked_term_is_a_word_of_the_target_in_any_of_its_forms():
    targets = ["Die Hunde bellen.", "Des Hundes Haus.", "Ein Hund."]
    sampler = TermSampler(targets, "de")
    rng = np.random.default_rng(0)
    marked = [sampler.marked("The dogs bark.", targets[0], rng).split(" || ") for _ in range(200)]
    assert {source for source, *_ in marked} == {"The dogs bark."}
    words = {word for _, *terms in marked for term in terms for word in term.split()}
    assert words == {"Die", "Hunde", "Hundes", "Hund", "bellen"}
