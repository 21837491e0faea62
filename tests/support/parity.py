"""A model folder of ours against a model of transformers, from raw text."""

from pathlib import Path

import numpy as np
import torch

from manyheads.checkpoint.model_folder import ModelFolder
from manyheads.data.examples import Examples, Sentences
from manyheads.data.loader.stream import MicroBatch
from manyheads.interop.weights import hf_order
from manyheads.parallel.grid import Grid
from manyheads.tasks.trained import load_trained


def assert_same_ids(ours, theirs, sources, targets=(), languages=(None, None)):
    tokenizer = ModelFolder.find(Path(ours)).tokenizer().between(*languages)
    order = np.array(hf_order(tokenizer))
    for side, texts, encode in (("source", sources, tokenizer.encode), ("target", targets, tokenizer.encode_targets)):
        if texts:
            before, end = ((), ()) if tokenizer.keeps_spacing else tokenizer.frame(side)
            expected = theirs(**{"text" if side == "source" else "text_target": list(texts)}).input_ids
            assert [order[[*before, *ids, *end]].tolist() for ids in encode(texts)] == expected


@torch.no_grad()
def assert_same_logits(ours, model, theirs, pairs, languages=None):
    """With its `labels`, transformers makes the decoder's input itself."""
    folder = ModelFolder.find(Path(ours))
    task, ensemble = load_trained([folder], Grid(), "fp32", languages=languages)
    (inference,) = ensemble.models
    tokenizer = task.tokenizer
    config = folder.card.model
    rows = np.arange(config.labels) if config.labels else np.argsort(hf_order(tokenizer))
    for source, target in pairs:
        inputs = theirs([source], return_tensors="pt")
        (ids,) = tokenizer.encode([source])
        if not config.encoder_layers:
            examples = Examples.from_targets(Sentences.from_ids([ids]))
            first = [] if inputs.input_ids.shape[1] > len(ids) else [theirs.eos_token_id]
            inputs = {"input_ids": torch.tensor([[*first, *inputs.input_ids[0]]])}
        elif config.decoder_layers:
            examples = Examples.from_pairs([(source, target)], tokenizer)
            inputs = theirs([source], text_target=[target], return_tensors="pt")
        elif folder.card.task.name == "classification":
            examples = task.encode([(source, "")])
        else:
            examples = Examples.from_labelled(
                [(ids, [(0, n, n + 1) for n in range(len(ids) + task.frame.size)])], task.frame
            )
        found = inference.model(
            inference.batch(MicroBatch(examples)), read_out=lambda matrix, x: matrix.logits(x)[:, rows]
        )
        torch.testing.assert_close(found, model(**inputs).logits.flatten(0, -2), rtol=0, atol=1e-4)


def assert_same_tensors(model, other):
    """A tensor that only the second has must be zeros."""
    expected = model.state_dict()
    found = other.state_dict()
    assert type(model) is type(other) and expected.keys() <= found.keys()
    for name, values in found.items():
        assert torch.equal(values, expected.get(name, 0 * values)), name


def generated(model, tokenizer, texts, **options):
    """transformers' output for each text by itself, with single spaces, and no special token but T5's sentinels."""
    unseen = {id_ for id_ in tokenizer.all_special_ids if "extra_id" not in tokenizer.convert_ids_to_tokens(id_)}
    outputs = (model.generate(**tokenizer([text], return_tensors="pt"), **options)[0].tolist() for text in texts)
    kept = ([id_ for id_ in ids if id_ not in unseen] for ids in outputs)
    decoded = (tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in kept)
    return [" ".join(text.split()) for text in decoded]
