"""Time and memory of a forward and backward pass over one long example, with each attention.

python benchmarks/long_inputs.py

Two layers of `tiny-base` in each stack, on one core, each case in a process of its own. The memory is the rise of the
peak resident size in a first pass. Unless that takes over 15 seconds, three more follow with the allocator as training
sets it. The time is the least, and includes laying out the attention.
"""

import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import psutil
import torch
from tabulate import tabulate

from manyheads.backends.choice import choose_backend
from manyheads.config.loading import load_config
from manyheads.data.loader.stream import MicroBatch
from manyheads.model.attention.sdpa import AttentionBuilder
from manyheads.model.batch import Batch, dummy_examples
from manyheads.model.transformer import Transformer
from manyheads.parallel.parameters import materialize
from manyheads.ranks.machine import reuse_freed_memory

LENGTHS = [1024, 2048, 4096, 8192, 16384, 32768]
SUMMARY = 256  # the encoder-decoder's target
WINDOW = "model.window=128"
ATTENTIONS = {
    "full": [],
    "window": [WINDOW],
    "BigBird": [WINDOW, "model.global_tokens=16", "model.random_blocks=3"],
    "Linformer": ["model.attention=linformer"],
    "Performer": ["model.attention=performer"],
    "Reformer": ["model.attention=reformer"],
}
CAUSAL = ("full", "window", "Performer", "Reformer")
CASES = {
    **{f"Encoder, {name}": ["task=tagging", *own] for name, own in ATTENTIONS.items()},
    **{f"Decoder, {name}": ["task=language_modeling", *ATTENTIONS[name]] for name in CAUSAL},
    "Encoder-decoder, Longformer": [WINDOW, "model.global_tokens=16"],
}


def measure(settings: list[str], length: int) -> str:
    reuse_freed_memory(1 << 60)  # the opposite, so that the resident size follows the tensors
    shape = ["model.encoder_layers=2", "model.decoder_layers=2", f"model.max_positions={length}"]
    config = load_config("tiny-base", [*shape, *settings]).resolved_model()
    backend = choose_backend("cpu")
    model = materialize(Transformer(config, 256, backend=backend), backend.device, torch.float32)
    attention = AttentionBuilder.best(config, backend, torch.float32)

    def one_pass(length: int) -> float:
        examples = dummy_examples(
            config, [(length, SUMMARY if config.encoder_layers and config.decoder_layers else length)]
        )
        start = time.perf_counter()
        model(Batch.of(MicroBatch(examples), attention)).backward()
        return time.perf_counter() - start

    one_pass(8)
    before = psutil.Process(os.getpid()).memory_info().rss
    first = one_pass(length)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    reuse_freed_memory()
    seconds = min([first, *(one_pass(length) for _ in range(3 * (first < 15)))])
    return f"{seconds:.2f} s, {memory / 2**20:,.0f} MiB"


def in_a_process(settings: list[str], length: int) -> str:
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(measure, settings, length).result()


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = [[name, *(in_a_process(settings, length) for length in LENGTHS)] for name, settings in CASES.items()]
    print(tabulate(rows, ["Tokens", *(f"{length:,}" for length in LENGTHS)], "github"))
    for reversible in (False, True):
        own = [*CASES["Encoder, Reformer"], f"model.reversible={reversible}"]
        shallow, deep = (in_a_process([*own, f"model.encoder_layers={layers}"], 8192) for layers in (4, 16))
        print(f"Reformer on 8,192 tokens, reversible={reversible}: 4 layers take {shallow}, and 16 take {deep}")
