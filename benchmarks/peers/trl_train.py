"""Trains SmolLM2 with one of TRL's trainers, and prints its rows a second, its peak memory and its losses."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import datasets
import sacrebleu
import torch
import transformers
import trl

job = json.loads(sys.argv[1])
rows = [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()]
if job["loss"] == "grpo":  # TRL keeps the name `completion` for its samples
    rows = [{"prompt": row["prompt"], "reference": row["completion"]} for row in rows]
step_ends = []
reference_seconds = []


class Clock(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        step_ends.append(time.perf_counter())


class TimedDpo(trl.DPOTrainer):
    def _precompute_ref_logps(self, *arguments, **options):
        start = time.perf_counter()
        result = super()._precompute_ref_logps(*arguments, **options)
        reference_seconds.append(time.perf_counter() - start)
        return result


def chrf(completions, reference, **_):
    pairs = zip(completions, reference, strict=True)
    return [sacrebleu.sentence_chrf(sample[0]["content"], [right[0]["content"]]).score for sample, right in pairs]


samples = 8 if job["loss"] == "grpo" else 1
dtype = torch.bfloat16 if job["precision"] == "bf16" else torch.float32
model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
with tempfile.TemporaryDirectory() as scratch:
    settings = {
        "output_dir": scratch,
        "use_cpu": True,
        "bf16": job["precision"] == "autocast",
        "gradient_checkpointing": False,
        "per_device_train_batch_size": job["batch"] * samples // job["passes"],
        "gradient_accumulation_steps": job["passes"],
        "max_steps": job["steps"],
        "learning_rate": job["lr"],
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    given = {"train_dataset": datasets.Dataset.from_list(rows), "callbacks": [Clock()]}
    given["processing_class"] = transformers.AutoTokenizer.from_pretrained(job["model"])
    if job["loss"] == "cross_entropy":
        config = trl.SFTConfig(**settings, train_sampling_strategy="group_by_length")
        trainer = trl.SFTTrainer(model, config, **given)
    elif job["loss"] == "dpo":
        trainer = TimedDpo(model, args=trl.DPOConfig(**settings, precompute_ref_log_probs=True), **given)
    else:
        config = trl.GRPOConfig(**settings, num_generations=samples, max_completion_length=job["most_tokens"])
        trainer = trl.GRPOTrainer(model, chrf, config, **given)
    trainer.train()

seconds_a_row = (step_ends[-1] - step_ends[0]) / (len(step_ends) - 1) / job["batch"] + sum(reference_seconds) / len(
    rows
)
memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print("\n" + json.dumps({"speed": 1 / seconds_a_row, "memory": memory, "losses": losses}))
