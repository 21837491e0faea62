"""Eole's own trainer and loader on the same pieces, timed from the end of one step to the end of another."""

import json
import sys
import time
from pathlib import Path

from eole.bin.run.train import train
from eole.config.run import TrainConfig
from eole.trainer import Trainer


def main(job: dict) -> None:
    folder = Path(job["folder"])
    shape = job["model"]
    pairs = json.loads((folder / "pairs.json").read_text())
    for side, name in enumerate(("source", "target")):
        (folder / name).write_text("".join(" ".join(map(str, pair[side][:-1])) + "\n" for pair in pairs))
    (folder / "vocabulary").write_text("".join(f"{id_}\t1\n" for id_ in range(4, job["vocab_size"])))
    marks = []
    take_step = Trainer._train_step

    def timed(trainer, batches, normalization, total_stats, *rest, **options):
        take_step(trainer, batches, normalization, total_stats, *rest, **options)
        marks.append((time.perf_counter(), total_stats.n_tokens))

    Trainer._train_step = timed
    stack = {"heads": shape["heads"], "transformer_ff": shape["d_ff"], "add_ffnbias": True}
    train(
        TrainConfig(
            seed=1 + job["round"],
            src_vocab=str(folder / "vocabulary"),
            share_vocab=True,
            src_vocab_size=job["vocab_size"],
            data={"corpus": {"path_src": str(folder / "source"), "path_tgt": str(folder / "target")}},
            model={
                "architecture": "transformer",
                "hidden_size": shape["d_model"],
                "layers": shape["encoder_layers"],
                "share_embeddings": True,
                "share_decoder_embeddings": True,
                "embeddings": {"word_vec_size": shape["d_model"], "position_encoding_type": "SinusoidalInterleaved"},
                **stack,
            },
            training={
                "model_path": str(folder / "eole-model"),
                "save_checkpoint_steps": 0,
                "train_steps": job["warm_up"] + job["steps"],
                "batch_type": "tokens",
                "normalization": "tokens",
                "batch_size": job["batch_tokens"],
                "bucket_size": len(pairs),
                "num_workers": 0,
                "optim": "adamw",
                "learning_rate": 1e-4,
                "max_grad_norm": job["clip_norm"] or 0,
                "label_smoothing": 0.1,
                "dropout": [shape["dropout"]],
                "attention_dropout": [0.0],
                "compute_dtype": "fp32",
                "self_attn_backend": "pytorch",
            },
        )
    )
    (start, before) = marks[job["warm_up"] - 1]
    (end, after) = marks[-1]
    print(json.dumps({"speed": (after - before) / (end - start)}))


main(json.loads(sys.argv[1]))
