"""Beam search in CTranslate2, on an export of our model. See ../decoding.py."""

import json
import statistics
import sys
import time
from pathlib import Path

import ctranslate2


def main(job: dict) -> None:
    folder = Path(job["folder"])
    workers = job["workers"]
    pieces = json.loads((folder / "shared_vocabulary.json").read_text())
    sources = [[pieces[id_] for id_ in ids] for ids in json.loads(Path(job["sources"]).read_text())]
    threads = {"inter_threads": workers, "intra_threads": job["cores"] // workers}
    model = ctranslate2.Translator(str(folder), compute_type="int8", **threads)
    model.translate_batch(sources[:4], **job["settings"])
    start = time.perf_counter()
    results = model.translate_batch(sources, **job["settings"])
    speed = len(sources) / (time.perf_counter() - start)
    print(json.dumps({"speed": speed, "tokens": statistics.mean(len(each.hypotheses[0]) for each in results)}))


main(json.loads(sys.argv[1]))
