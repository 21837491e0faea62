"""What back-translation, one model for two languages, distillation, pruning, real text and filters give, on Multi30k.

python benchmarks/team.py MULTI30K_FOLDER WORK_FOLDER [CASE ...]

The configs are written to the work folder, and a run that is done there is not repeated. Each trains on one rank.
"""

import json
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import sacrebleu
import yaml

import manyheads
from manyheads.config.loading import load_config, merged
from manyheads.data.corpora.corpus import training_corpora
from manyheads.data.corpora.text import read_lines, single_spaced
from manyheads.data.prepare.cleaning import Unseen, clean_text
from manyheads.data.prepare.report import Report

SHORT = {
    "extends": "multi30k",
    "model": {"encoder_layers": 3},
    "train": {"steps": 1000, "loss": "cross_entropy", "validate_every": 0, "checkpoint_every": 500},
    "average": {"last": 1},
    "parallel": {"data": 1},
    "decode": {"beam": 5},
    "score": {"tokenised": None, "metrics": ["wrong_language"]},
    "data": {"valid": None},
}
SETS = {"val": "val", "test": "test_2016_flickr"}
FIRST = [1, 5000]
OTHERS = [5001, 29000]


def file(part: str, lang: str) -> str:
    return str(DATA / f"{part}.{lang}.gz")


@cache
def lines(part: str, lang: str) -> list[str]:
    return [single_spaced(line) for line in read_lines(Path(file(part, lang)))]


def pairs(part: str, lang: str = "de", **options: Any) -> dict:
    return {"source": file(part, "en"), "target": file(part, lang), "target_lang": lang, **options}


def config(name: str, corpora: list[dict], langs: tuple[str, ...] = ("de",), **sections: Any) -> Path:
    direction = corpora[0].get("direction", "forward")
    tests = {f"{key}-{lang}": pairs(part, lang, direction=direction) for key, part in SETS.items() for lang in langs}
    own = {"run_dir": str(WORK / name), "data": {"train": corpora, "test": tests, "target_lang": langs[0]}}
    (path := WORK / f"{name}.yaml").write_text(yaml.safe_dump(merged(merged(SHORT, own), sections)))
    return path


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "manyheads", *map(str, arguments)], stdout=sys.stderr, check=True)


def run(path: Path) -> Path:
    command("run", path)
    for name, scores in json.loads((WORK / path.stem / "scores.json").read_text()).items():
        print(f"{path.stem}, {name}: BLEU {scores['bleu']:.2f}, {scores['wrong_language']:.1f}% in another language")
    return WORK / path.stem


def bilingual(lang: str) -> Path:
    return config(f"en-{lang}", [pairs("train", lang)], (lang,))


def few_pairs(name: str, steps: int, **options: Any) -> Path:
    return config(name, [pairs("train", rows=FIRST, **options)], model={"dropout": 0.3}, train={"steps": steps})


def back_translation() -> None:
    reverse = few_pairs("reverse", 900, direction="reverse")
    mono = {"target": file("train", "de"), "rows": OTHERS, "tag": "<bt>"}
    mono |= {"translated_by": str(reverse), "decode": {"top_k": 3}}
    run(config("back-translated", [pairs("train", rows=FIRST, weight=2), mono], train={"steps": 1300}))
    run(few_pairs("few-pairs", 1300))


def multilingual() -> None:
    langs = ("de", "fr")
    for lang in langs:
        run(bilingual(lang))
    both = [pairs("train", lang) for lang in langs]
    run(config("en-de-fr", both, langs, data={"target_tags": True, "vocab_size": 5000}, train={"steps": 2000}))


def student() -> None:
    teacher = run(bilingual("de"))
    distilled = [{"source": file("train", "en"), "translated_by": str(WORK / "en-de.yaml")}]
    small = run(config("student", distilled, model={"decoder_layers": 1}, decode={"beam": 1}))
    models = {"teacher": manyheads.load(teacher), "greedy teacher": manyheads.load(teacher, beam=1)}
    compare_speeds(models | {"student": manyheads.load(small)})


def compare_speeds(models: dict) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in models}
    found = {}
    for name, model in [*models.items()] * 3:
        start = time.perf_counter()
        found[name] = model.translate(lines(SETS["test"], "en"), as_is=True)
        seconds[name].append(time.perf_counter() - start)
    for name, own in seconds.items():
        ratio = statistics.median(first / each for first, each in zip(next(iter(seconds.values())), own, strict=True))
        print(f"{name}: BLEU {bleu(found[name], lines(SETS['test'], 'de')):.2f}, {ratio:.2f} times the first's speed")


def pruned() -> None:
    """From the whole recipe, since a short run's model would gain from any further steps."""
    whole, cut, tuned = (WORK / name for name in ("multi30k", "multi30k-cut", "multi30k-pruned"))
    alone = ("parallel.data=1", "train.validate_every=0")
    command("run", "multi30k", f"run_dir={whole}", *alone)
    if not cut.exists():
        command("prune", whole, "multi30k", "--decoder-layers=1", "--d-ff=112", "--output", cut)
    tuning = (f"train.init_from={cut}", f"train.loss={{name: distillation, teacher: {whole / 'model'}}}")
    command("run", "multi30k", f"run_dir={tuned}", *alone, *tuning, "train.steps=3000", "optimizer.lr=0.005")
    compare_speeds({"whole": manyheads.load(whole), "pruned": manyheads.load(tuned)})


def bleu(translations: list[str], references: list[str]) -> float:
    return sacrebleu.corpus_bleu(translations, [references]).score


def in_fives(texts: list[str]) -> list[str]:
    return [" ".join(texts[at : at + 5]) for at in range(0, len(texts), 5)]


def text() -> None:
    model = manyheads.load(run(bilingual("de")))
    sources = lines(SETS["test"], "en")
    references = lines(SETS["test"], "de")
    stopped = [number for number, source in enumerate(sources) if source.endswith(".")]
    for numbers in (range(len(sources)), stopped):
        own = [sources[n] for n in numbers]
        wanted = in_fives([references[n] for n in numbers])
        ways = {"apart": in_fives(model.translate(own, as_is=True)), "in fives": model.translate(in_fives(own))}
        ways |= {} if numbers is stopped else {"in fives, as they are": model.translate(in_fives(own), as_is=True)}
        for name, found in ways.items():
            print(f"{len(own)} captions {name}: BLEU {bleu(found, wanted):.2f}")


def filters() -> None:
    """The scoring model has not seen these pairs."""
    english, german, french = (lines("train", lang)[-10000:] for lang in ("en", "de", "fr"))
    rng = random.Random(1)
    kinds = ["wrong language", "copied", "misaligned", *["clean"] * 12]
    rows = {
        (english[n], [french[n], english[n], rng.choice(german), *[german[n]] * 12][n % 15]): kinds[n % 15]
        for n in range(len(english))
    }
    (noisy := WORK / "noisy.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in rows))
    clean = {"language": True, "script": True, "numbers": True}
    clean["score"] = {"by": str(run(few_pairs("few-pairs", 1300))), "least": -5.75}  # chosen on rows 5,001 to 7,000
    path = config("filtered", [{"path": str(noisy), "quoted": False}], data={"clean": clean})
    command("prepare", path, "--model-work")
    corpora = training_corpora(load_config(path).resolved_data)
    passed = clean_text(corpora, Unseen([], corpora[0].task), Counter(), Report(), 0, 1)
    kept = Counter(rows[pair[1:]] for pair in passed)
    for kind, count in Counter(rows.values()).items():
        print(f"{kind}: {1 - kept[kind] / count:.1%} of {count:,} pairs are dropped")


CASES = {
    each.__name__.replace("_", "-"): each for each in (back_translation, multilingual, student, pruned, text, filters)
}

if __name__ == "__main__":
    DATA, WORK = (Path(path).absolute() for path in sys.argv[1:3])
    WORK.mkdir(parents=True, exist_ok=True)
    for case in sys.argv[3:] or CASES:
        CASES[case]()
