"""`translate` on a long file and on real text."""

import gzip
import os
import signal
from pathlib import Path

import pytest
import sacrebleu
from support.harness import Command, manyheads, pairs_in

from manyheads import Translator
from manyheads.inference import output, streaming


def small_chunks(kill_after=None):
    def before():
        streaming._BATCHES_READ_AHEAD = 1
        append = output.LineOutput.append

        def dying(self, text, items):
            append(self, text, items)
            if items == kill_after:
                with self.path.open("ab") as file:
                    file.write(b"half a li")
                os.killpg(0, signal.SIGKILL)

        output.LineOutput.append = dying

    return before


@pytest.mark.parametrize("name", ["out.de", "out.de.gz"])
def test_a_killed_translation_goes_on_from_its_last_chunk_on_other_ranks(small, trained, name):
    sources = [source for source, _ in pairs_in(small.parent / "test")]
    command = ("translate", trained, f"--input={small.parent}/test.en", f"--output={name}", "--batch-size=4")
    command += ("--precision=fp32", "--top-k=5")
    assert Command(*command, "--seed=2", before=small_chunks(8)).finish().code
    assert "Resuming" not in Command(*command, before=small_chunks(12)).finish().err  # the settings are others
    assert not Path(name).exists()
    assert "Resuming after line 12" in manyheads(*command, "--data=2", "--tensor=2", before=small_chunks()).err
    text = (gzip.decompress if name.endswith(".gz") else bytes)(Path(name).read_bytes()).decode()
    assert text.splitlines() == Translator(trained, precision="fp32", top_k=5).translate(sources)
    assert [path.name for path in Path().glob("*out*")] == [name]


def test_a_paragraph_is_its_sentences_and_a_flag_gives_the_line_as_it_is(small, trained):
    sources = [source for source, _ in pairs_in(small.parent / "test")[:5]]
    model = Translator(trained, precision="fp32")
    paragraph = " ".join(sources)
    apart = model.translate(sources)
    Path("terms.tsv").write_text("dog\tKöter\n")
    lines = f"{paragraph}\n\n<b>The dog</b> sees https://a.org/b.\n"
    found = manyheads("translate", trained, "--precision=fp32", "--glossary=terms.tsv", stdin=lines).out.splitlines()
    assert found[1] == "" and all(part in found[2] for part in ("<b>", "</b>", "https://a.org/b", "Köter"))
    assert model.translate([paragraph]) == [" ".join(apart)]
    whole = manyheads("translate", trained, "--precision=fp32", "--as-is", stdin=paragraph).out
    assert whole == f"{model.n_best([paragraph], 1)[0][0].text}\n" != f"{' '.join(apart)}\n"


def test_mbr_takes_the_sample_that_is_nearest_to_the_others(trained):
    model = Translator(trained, precision="fp32", temperature=1.5)
    source = ["The young dog has thanked a sheep."]
    samples = [each.text for each in model.n_best(source, 9)[0]]
    best = max(samples, key=lambda one: sum(sacrebleu.sentence_chrf(one, [other]).score for other in samples))
    assert model.translate(source, as_is=True, mbr=9) == [best] and len(set(samples)) > 5
