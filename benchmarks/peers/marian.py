"""transformers' MarianMT, or with experts its Switch, in a bare loop with fused Adam, which beats its Trainer.

Its batches are built beforehand, and from sentences of like length, so that little of them is padding; or,
with the argument `same`, they are those of manyheads, each padded whole. In bf16 it sees the timed batches once
beforehand, so that it has its kernels for all their shapes.

Several processes share each batch and exchange gradients. With the argument `apart`, each has batches of its share of
the tokens and exchanges nothing. That trains no one model, and is a bound on what any way to exchange could reach.
"""

import json
import os
import random
import resource
import sys
import time
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import MarianConfig, MarianMTModel

PAD = 0
BOS = 2
EOS = 3
SPECIAL_IDS = {"pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": BOS}


def batches(pairs: list, tokens: int) -> list[list]:
    """Each has at most this many real tokens on a side, as ours do."""
    found = [[]]
    used = (0, 0)
    for pair in pairs:
        used = [count + len(side) for count, side in zip(used, pair, strict=True)]
        if max(used) > tokens:
            found.append([])
            used = list(map(len, pair))
        found[-1].append(pair)
    return found[:-1]


def switch(shape: dict, vocab_size: int) -> torch.nn.Module:
    """With room for every token, as ours has. Its balance loss is left out, which only saves it time."""
    from transformers import SwitchTransformersConfig, SwitchTransformersForConditionalGeneration

    config = SwitchTransformersConfig(
        vocab_size=vocab_size,
        **{key: shape[key] for key in ("d_model", "d_ff")},
        d_kv=shape["d_model"] // shape["heads"],
        num_heads=shape["heads"],
        num_layers=shape["encoder_layers"],
        num_decoder_layers=shape["decoder_layers"],
        num_sparse_encoder_layers=shape["encoder_layers"] // shape["expert_every"],
        num_sparse_decoder_layers=shape["decoder_layers"] // shape["expert_every"],
        num_experts=shape["experts"],
        expert_capacity=1024,
        router_jitter_noise=0.0,
        dropout_rate=shape["dropout"],
        use_cache=False,
        **SPECIAL_IDS,
    )
    return SwitchTransformersForConditionalGeneration(config)


def marian(shape: dict, vocab_size: int) -> torch.nn.Module:
    sizes = {"attention_heads": shape["heads"], "ffn_dim": shape["d_ff"]}
    config = MarianConfig(
        vocab_size=vocab_size,
        d_model=shape["d_model"],
        dropout=shape["dropout"],
        activation_function="relu",
        scale_embedding=True,
        use_cache=False,
        **SPECIAL_IDS,
        **{f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in sizes.items()},
        **{key: shape[key] for key in ("encoder_layers", "decoder_layers")},
    )
    return MarianMTModel(config)


def main(job: dict) -> None:
    rank = int(os.environ.get("RANK", 0))
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    has_experts = bool(job["model"]["experts"])
    device = torch.device(job["device"])
    model = forward = (switch if has_experts else marian)(job["model"], job["vocab_size"]).to(device).train()
    is_apart = sys.argv[2:] == ["apart"]
    if is_apart:
        job["batch_tokens"] //= ranks
    if ranks > 1:
        torch.distributed.init_process_group(
            "gloo", f"file://{job['folder']}/store-{os.getppid()}-{job['round']}", rank=rank, world_size=ranks
        )
    if ranks > 1 and not is_apart:
        forward = torch.nn.parallel.DistributedDataParallel(
            model, broadcast_buffers=False, gradient_as_bucket_view=True, find_unused_parameters=has_experts
        )
    adam = torch.optim.AdamW(model.parameters(), 1e-4, (0.9, 0.98), 1e-9, fused=True)

    pairs = json.loads(Path(job["folder"], "pairs.json").read_text())
    if sys.argv[2:] == ["same"]:
        chosen = batches(pairs, job["batch_tokens"])[: job["warm_up"] + job["steps"]]
    else:
        every = batches(sorted(pairs, key=lambda pair: (max(map(len, pair)), len(pair[1]))), job["batch_tokens"])
        spread = [every[len(every) * (2 * n + 1) // (2 * job["steps"])] for n in range(job["steps"])]  # all lengths
        random.Random(0).shuffle(spread)
        chosen = [every[len(every) // 2]] * job["warm_up"] + spread
    if job["precision"] == "bf16":
        chosen = chosen[job["warm_up"] :] * 2
        job["warm_up"] = job["steps"]
    steps = []
    for batch in chosen:
        own = batch if is_apart else batch[rank::ranks]
        source, labels = (
            pad_sequence([torch.tensor(pair[side]) for pair in own], True, padding).to(device)
            for side, padding in ((0, PAD), (1, -100))
        )
        steps.append((source, labels, sum(len(target) for _, target in batch)))

    for number, (source, labels, tokens) in enumerate(steps):
        if number == job["warm_up"]:
            if ranks > 1:
                torch.distributed.barrier()
            start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=job["precision"] == "bf16"):
            shifted = model.prepare_decoder_input_ids_from_labels(labels)
            logits = forward(input_ids=source, attention_mask=source != PAD, decoder_input_ids=shifted).logits
            loss = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), labels.flatten(), reduction="sum", label_smoothing=0.1
            )
        del logits
        (loss / tokens).backward()
        if job["clip_norm"]:
            torch.nn.utils.clip_grad_norm_(model.parameters(), job["clip_norm"])
        adam.step()
        adam.zero_grad()
        loss.item()
    speed = sum(tokens for *_, tokens in steps[job["warm_up"] :]) / (time.perf_counter() - start)
    if is_apart:
        speeds = torch.tensor(speed)
        torch.distributed.all_reduce(speeds)
        speed = speeds.item()
    print(json.dumps({"speed": speed, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}))


main(json.loads(sys.argv[1]))
