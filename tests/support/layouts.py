"""The layouts that runs are tried on, and a check of the weights that several ranks hold."""

import hashlib
import json
from collections import defaultdict
from pathlib import Path

from support.harness import metric

ACCUMULATING = "train.micro_batch_tokens=60"  # two passes on each of two data ranks
FEW_TOKENS = "decode.max_tokens=3"  # whole translations in validation can cost more than the steps before them


def note_fragments(trainer, step):
    experts = (each for each in trainer.model.parameters() if each.placement.is_expert)
    assert not any(getattr(each, "ds_tensor", each).storage_offset() % 8 for each in experts), "a GPU needs alignment"
    if step.number == trainer.config.train.steps:
        digests = [
            (fragment.name, fragment.start, hashlib.sha256(fragment.weights.numpy().tobytes()).hexdigest())
            for fragment in trainer.engine.fragments()
        ]
        Path(f"rank-{trainer.grid.world.rank}.json").write_text(json.dumps(digests))


def assert_copies_are_identical(overrides, stages_share=True):
    copies = defaultdict(list)
    for path in Path().glob("rank-*.json"):
        for name, start, digest in json.loads(path.read_text()):
            copies[name, start].append(digest)
    assert all(len(set(digests)) == 1 for digests in copies.values())
    has_copies = any("tensor" in word or ("pipeline" in word and stages_share) for word in overrides)
    assert max(map(len, copies.values())) > 1 or not has_copies


def assert_translates_alike(run, reference):
    """Assert that two runs' validations have the same chrF. BLEU is often 0 after a few steps, whatever was decoded."""
    expected = metric(reference, "valid/chrf")
    assert min(expected.values()) > 0
    assert metric(run, "valid/chrf") == expected


LAYOUTS = [
    ("fp32", "train.micro_batch_tokens=200"),
    ("fp32", "data=2 train.micro_batch_tokens=32"),
    ("fp32", f"data=2 zero=2 {ACCUMULATING}"),
    ("fp32", f"data=2 zero=3 {ACCUMULATING}"),
    ("fp32", f"data=2 offload=true {ACCUMULATING}"),
    ("fp32", f"data=2 zero=2 offload=true {ACCUMULATING}"),
    ("fp32", "data=2 zero=3 offload=true activation_checkpointing=true"),
    ("fp32", "tensor=2"),
    ("fp32", "tensor=4 train.micro_batch_tokens=200"),
    ("fp32", "pipeline=2 cuts=[2]"),
    ("fp32", "pipeline=3 cuts=[1,3] activation_checkpointing=true train.micro_batch_tokens=40"),
    ("fp32", "pipeline=4 cuts=[1,2,4]"),
    ("fp32", "pipeline=2 data=3"),
    ("fp32", "tensor=2 data=2 zero=3"),
    ("fp32", f"tensor=2 pipeline=2 data=2 {ACCUMULATING}"),
    ("bf16", f"data=2 zero=2 {ACCUMULATING}"),
    ("bf16", "data=2 zero=3"),
    ("bf16", "pipeline=3 offload=true"),
    ("bf16", "tensor=2 pipeline=2 data=2"),
    ("fp16", "data=2 zero=2 offload=true"),
    ("fp16", "data=2 zero=3"),
    ("fp16", "tensor=2 pipeline=2 data=2"),
    ("bf16", f"data=2 {ACCUMULATING}"),
    ("bf16", f"tensor=2 data=2 zero=3 activation_checkpointing=true {ACCUMULATING}"),
]


# The generic backend meets each way to split, ZeRO stage and precision at least once, and offloading and recomputing.
GENERIC_LAYOUTS = [
    ("fp32", "data=2 train.micro_batch_tokens=32"),
    ("fp32", f"data=2 zero=2 {ACCUMULATING}"),
    ("fp32", f"data=2 zero=3 {ACCUMULATING}"),
    ("fp32", f"data=2 offload=true {ACCUMULATING}"),
    ("fp32", "data=2 zero=3 offload=true activation_checkpointing=true"),
    ("fp32", "pipeline=3 cuts=[1,3] activation_checkpointing=true train.micro_batch_tokens=40"),
    ("fp32", "pipeline=2 data=3"),
    ("fp32", "tensor=2 data=2 zero=3"),
    ("bf16", f"data=2 zero=2 {ACCUMULATING}"),
    ("bf16", "pipeline=3 offload=true"),
    ("bf16", "tensor=2 pipeline=2 data=2"),
    ("fp16", "data=2 zero=2 offload=true"),
    ("fp16", "data=2 zero=3"),
]
