"""`translate` and `rescore` with a model that has learnt a little."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import torch
from support.harness import (
    Command,
    checkpoints,
    flip_a_bit,
    manyheads,
    refused,
    wait_until,
    write_pairs,
)

from manyheads import Translator, UserError
from manyheads.data.corpora.synthetic import synthetic_corpus
from manyheads.data.corpora.text import read_lines
from manyheads.parallel.tensor import Matrix

SOURCES = [source for source, _ in synthetic_corpus()["test"][:70]]
TEXT = "".join(f"{line}\n" for line in SOURCES)


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


def test_batch_size_1_gives_what_64_gives(trained):
    alone, together = (Translator(trained, precision="fp32").n_best(SOURCES, 3, batch_size=size) for size in (1, 64))
    assert [[text for text, _ in line] for line in alone] == [[text for text, _ in line] for line in together]
    np.testing.assert_allclose(
        [[s for _, s in line] for line in alone], [[s for _, s in line] for line in together], atol=1e-4
    )


def test_bf16_gives_nearly_what_fp32_gives(trained):
    exact, rounded = (Translator(trained, precision=precision) for precision in ("fp32", "bf16"))
    expected = exact.translate(SOURCES)
    assert sacrebleu.corpus_bleu(rounded.translate(SOURCES), [expected]).score > 90
    pairs = list(zip(SOURCES, expected, strict=True))
    one, other = ([score.log_probability / score.tokens for score in model.score(pairs)] for model in (exact, rounded))
    assert one != other
    np.testing.assert_allclose(one, other, atol=0.05)


def test_n_lines_in_and_n_lines_out(trained):
    lines = ["", SOURCES[0], " \t", "The dog\u2028sees\x85the\rcat.", "the dog " * 400, "\x00🙂", SOURCES[1]]
    outcome = manyheads("translate", trained, "--beam", 1, "--precision=fp32", stdin="\n".join(lines))
    *out, end = outcome.out.split("\n")
    assert (end, [bool(line) for line in out[:5]], len(out)) == ("", [False, True, False, True, True], 7)
    assert [out[1], out[3], out[6]] == Translator(trained, precision="fp32", beam=1).translate(
        [SOURCES[0], "The dog sees the cat.", SOURCES[1]]
    )
    assert "warning" not in outcome.err  # the line of 800 tokens is translated in parts, so none of it is left out
    assert manyheads("translate", trained).out == ""


def test_n_best_lists_have_line_numbers_and_falling_scores(trained):
    Path("in").write_text(f"{SOURCES[0]}\n\n{SOURCES[1]}\n")
    manyheads("translate", trained, "--input", "in", "--output", "out", "--n-best", 3)
    numbers, scores, texts = zip(*(line.split("\t") for line in read_lines(Path("out"))), strict=True)
    assert "".join(numbers) == "111222333"
    assert float(scores[0]) > float(scores[1]) > float(scores[2])
    assert list(texts[::3]) == Translator(trained).translate([SOURCES[0], "", SOURCES[1]], as_is=True)


@pytest.mark.parametrize("flags", ["--data 3", "--tensor 2", "--pipeline 5", "--tensor 2 --pipeline 2 --data 2"])
def test_ranks_give_the_same_text_as_one_process(trained, flags):
    out = manyheads(
        "translate", trained, "--batch-size", 7, "--precision=fp32", *flags.split(), stdin="\n".join(SOURCES[:22])
    ).out
    assert out.splitlines() == Translator(trained, precision="fp32").translate(SOURCES[:22])


def test_translate_refuses_bad_input_and_keeps_the_old_output(run):
    Path("out").write_text("precious")
    assert "standard input, line 2" in refused("translate", run, "--output", "out", stdin=b"fine\n\xff\n")
    assert "from 1 to 4" in refused("translate", run, "--output", "out", "--n-best", 5, stdin="a")
    assert Path("out").read_text() == "precious"
    assert "length_penalty=5000" in refused("translate", run, "--length-penalty", 5000)
    assert "cannot read absent" in refused("translate", run, "--input", "absent")
    assert "not a model folder" in refused("translate", "absent")
    assert "--tensor=3 does not divide" in refused("translate", run, "--tensor", 3)
    flip_a_bit(next(run.glob("model/weights-*")))
    assert "is damaged" in refused("translate", run, stdin="a")
    flip_a_bit(run / "model/tokenizer.model")
    assert "tokenizer.model is damaged or was changed" in refused("translate", run, stdin="a")


def test_output_to_dev_stdout_is_appended_and_a_users_copy_of_a_checkpoint_is_ignored(run):
    shutil.copytree(checkpoints(run)[-1], f"{checkpoints(run)[-1]}-copy1")
    outcome = manyheads("translate", run, "--output", "/dev/stdout", stdin=SOURCES[0], before=lambda: print("earlier"))
    assert outcome.out.splitlines() == ["earlier", *Translator(run / "model").translate(SOURCES[:1])]


def test_gpus_that_torch_cannot_use_are_reported(trained, monkeypatch):
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)  # other tests' import of DeepSpeed sets it
    assert "cannot use them" in refused(
        "translate", trained, before=lambda: setattr(torch.cuda, "device_count", lambda: 1)
    )


def test_the_python_interface_refuses_mistakes(trained):
    with pytest.raises(TypeError, match="not one string"):
        Translator(trained).translate("The dog sees the cat.")
    with pytest.raises(UserError, match="did you mean beam"):
        Translator(trained, beams=2)


def test_a_model_folder_is_all_that_translation_needs(trained):
    shutil.copytree(trained / "model", "alone")
    assert Translator("alone").translate(SOURCES[:3]) == Translator(trained).translate(SOURCES[:3])


def test_samples_depend_on_the_seed_and_the_line_alone(trained):
    translator = Translator(trained, precision="fp32", temperature=1.5)
    samples = translator.translate(SOURCES)
    out = manyheads(
        "translate", trained, "--temperature=1.5", "--batch-size=1", "--data=2", "--precision=fp32", stdin=TEXT
    ).out
    assert out.splitlines() == samples != translator.translate(SOURCES, seed=2)
    assert translator.translate(SOURCES, top_k=1) == Translator(trained, precision="fp32", beam=1).translate(SOURCES)
    assert len(set(translator.n_best(SOURCES[:1], 9)[0])) > 4


def test_given_pairs_get_the_scores_that_the_search_gave_them_on_any_ranks(trained):
    translator = Translator(trained, precision="fp32")
    best = [translations[0] for translations in translator.n_best(SOURCES[:20], 1)]
    pairs = [*((source, text) for source, (text, _) in zip(SOURCES, best, strict=False)), ("", "")]
    scores = translator.score(pairs)
    # A search may spell its text in other pieces than the tokenizer would.
    assert sum(abs(given.score - score) < 1e-4 for given, (_, score) in zip(scores, best, strict=False)) > 15
    write_pairs(Path("pairs"), pairs)
    out = manyheads(
        "rescore", trained, "--source=pairs.en", "--target=pairs.de", "--tensor=2", "--pipeline=2", "--precision=fp32"
    ).out
    np.testing.assert_allclose(np.loadtxt(out.splitlines()), scores, atol=2e-4)
    Path("pairs.tsv").write_text("alone\t\n\t\na\tb\n")
    assert len(manyheads("rescore", trained, "--pairs=pairs.tsv").out.splitlines()) == 3
    assert "or else --pairs" in refused("rescore", trained, "--source=pairs.en")


def test_an_ensemble_takes_the_mean_of_its_models_probabilities(trained, unbroken):
    models = [trained, unbroken()]
    (first,), (second,), (both,) = (
        Translator(some, precision="fp32").score([(SOURCES[0], "")]) for some in (*models, models)
    )
    assert np.exp(both.log_probability) == pytest.approx(np.exp([first[1], second[1]]).mean(), rel=1e-4)
    together = Translator(models, precision="fp32").n_best(SOURCES[:10], 1)
    pairs = [(source, best.text) for source, (best,) in zip(SOURCES, together, strict=False)]
    found = Translator(models, precision="fp32").score(pairs)
    assert sum(abs(given.score - best.score) < 1e-4 for given, (best,) in zip(found, together, strict=True)) > 5
    out = manyheads("translate", *models, "--tensor=2", "--precision=fp32", stdin="\n".join(SOURCES[:10])).out
    assert out.splitlines() == [text for _, text in pairs]


@pytest.mark.parametrize("flags", [[], ["--tensor=2"]])
def test_a_line_that_is_piped_in_is_answered_while_the_pipe_stays_open(trained, flags):
    os.mkfifo("pipe")
    pipe = os.open("pipe", os.O_RDWR)

    def before():
        os.close(pipe)
        os.dup2(os.open("pipe", os.O_RDONLY), 0)
        os.dup2(os.open("out", os.O_WRONLY), 1)

    Path("out").touch()
    command = Command("translate", trained, "--precision=fp32", *flags, before=before)
    for count, source in enumerate(SOURCES[:2], 1):
        os.write(pipe, f"{source}\n".encode())
        wait_until(lambda count=count: Path("out").read_text().count("\n") == count, 60)
    os.close(pipe)
    assert command.finish().code == 0
    assert Path("out").read_text().splitlines() == Translator(trained, precision="fp32").translate(SOURCES[:2])


def test_int8_scores_nearly_as_fp32_does_but_not_exactly(trained):
    exact, rounded = (Translator(trained, precision=precision) for precision in ("fp32", "int8"))
    expected = exact.translate(SOURCES, as_is=True)
    found = manyheads("translate", trained, "--as-is", "--precision=int8", "--tensor=2", stdin=TEXT).out.splitlines()
    assert sum(one == other for one, other in zip(found, expected, strict=True)) > 0.8 * len(SOURCES)
    pairs = list(zip(SOURCES, expected, strict=True))
    errors = [abs(one.score - other.score) for one, other in zip(rounded.score(pairs), exact.score(pairs), strict=True)]
    assert 0 < np.mean(errors) < 0.05
    matrices = [each for each in rounded._ensemble.models[0].model.modules() if isinstance(each, Matrix)]
    assert matrices and all(matrix.is_int8 for matrix in matrices)
