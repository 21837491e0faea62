"""Beam search in transformers or CTranslate2, on an export of our model, for a fixed count of tokens."""

import json
import sys
import time
from pathlib import Path


def main(job: dict, library: str, workers: int) -> None:
    folder, size, length = Path(job["folder"]), job["batch"], job["length"]
    sources = json.loads((folder / "sources.json").read_text())
    if library == "ctranslate2":
        import ctranslate2

        pieces = json.loads((folder / library / "shared_vocabulary.json").read_text())
        model = ctranslate2.Translator(
            str(folder / library), inter_threads=workers, intra_threads=job["cores"] // workers
        )

        def translate(some: list[list[int]]) -> None:
            limits = {"min_decoding_length": length, "max_decoding_length": length}
            model.translate_batch(
                [[pieces[id_] for id_ in ids] for ids in some], beam_size=4, max_batch_size=size, **limits
            )
    else:
        import torch
        from transformers import AutoModelForSeq2SeqLM

        model = AutoModelForSeq2SeqLM.from_pretrained(folder / library)

        def translate(some: list[list[int]]) -> None:
            for batch in torch.tensor([[*ids, 3] for ids in some]).split(size):
                model.generate(batch, num_beams=4, min_new_tokens=length, max_new_tokens=length)

    translate(sources[:size])
    start = time.perf_counter()
    translate(sources)
    print(json.dumps({"speed": len(sources) / (time.perf_counter() - start)}))


main(json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
