"""`manyheads import`: a model of transformers as a model folder, a tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

from manyheads.checkpoint.model_folder import MODEL_FILE, ModelCard
from manyheads.checkpoint.tensors import WEIGHTS, TensorShard, write_index, write_tensor_shards
from manyheads.config.choice import TaskChoice
from manyheads.config.reading import validate
from manyheads.config.resolved import ModelSpec
from manyheads.data.tokenizers.base import TOKENIZER_FILE
from manyheads.data.tokenizers.bundle import Bundle
from manyheads.errors import UserError
from manyheads.files import new_folder, sha256_of_file
from manyheads.interop.families.base import OWN_KEY, Family, HfConfig, families, head_of, refusal, task_with
from manyheads.interop.families.remote_code import OWN_TOKENIZER
from manyheads.interop.from_hf_tokenizer import read_tokenizer
from manyheads.interop.from_peft import AdaptedTensors, PeftAdapter
from manyheads.interop.generation import our_decode
from manyheads.interop.hf_files import SMALL_FILES, Tensors, fetch, read_json
from manyheads.interop.weights import fused, hf_order
from manyheads.model.description import describe
from manyheads.tasks.question_answering import LABELS


def import_model(
    name: str,
    output: Path,
    prefix: str | None,
    family_name: str | None = None,
    task: str | None = None,
    base: str | None = None,
) -> str:
    """Write the model folder, and return what to tell the user. An adapter of PEFT is merged into its base."""
    with new_folder(output) as folder:
        adapter = PeftAdapter.within(name)
        if base and not adapter:
            raise UserError(f"--base is for an adapter of PEFT, and {name} has no adapter_config.json")
        if adapter:
            name = base or adapter.base()
        theirs = read_json(fetch(name, ["config.json"]) / "config.json")
        with _about(name):
            family = _family_of(theirs, families(family_name))
            theirs = family.defaults | {key: value for key, value in theirs.items() if value is not None}
            head, settings = family.head(theirs), family.our_config(theirs)
            labels = _labels(theirs) if "Classification" in head else LABELS * (head == "QuestionAnswering")
        if task and head_of(validate(TaskChoice, {"name": task}, "--task")) != head:
            raise UserError(f"{name} has a head for {task_with(head)}, which does not suit --task {task}")
        model = validate(ModelSpec, {"labels": len(labels)} | settings, f"{name}/config.json")
        source = fetch(name, SMALL_FILES)
        naming = (name, family.prefix, family.aliases)
        tensors = AdaptedTensors(*naming, adapter) if adapter else Tensors(*naming)
        with _about(name):
            model = family.completed(model, tensors)
            rows = len(
                family.read(
                    tensors,
                    model,
                    f"embeddings.{model.matrix_of('source' if model.encoder_layers else 'target')}.weight",
                )
            )
            tokenizer, found = _tokenizer_and_its_use(source, family, theirs, model, rows)
        (folder / TOKENIZER_FILE).write_bytes(tokenizer)
        values = {
            "task": task_with(head),
            "labels": labels,
            "precision": _precision(theirs),
            **found,
            **theirs.get(OWN_KEY, {}),
        }
        values |= {"task": task} if task else {}
        values |= {"model": model, "vocab_size": rows, "tokenizer_sha256": sha256_of_file(folder / TOKENIZER_FILE)}
        card = validate(
            ModelCard, values | {"steps": [], "trained_to": 0} | ({"prefix": prefix} if prefix else {}), name
        )
        description, order = describe(model, rows), hf_order(card.tokenizer.build(folder / TOKENIZER_FILE, False))
        kept = (TensorShard(key, each.shape, 0, each.ravel()) for key, each in family.kept(tensors, model) if each.size)
        try:
            shards = chain(fused(description, partial(family.read, tensors, model), order), kept)
            write_index(folder, WEIGHTS, [write_tensor_shards(folder, WEIGHTS, 0, shards)])
        except ValueError as error:
            raise UserError(f"{name}: the weights do not have the sizes that config.json gives: {error}") from None
        if adapter:
            adapter.check_all_is_used()
        card.write(folder / MODEL_FILE)
    is_open = head == "SequenceClassification" and not (task or OWN_KEY in theirs)
    advice = ". If it compares two texts, import it with --task pair_classification" * is_open
    if adapter:
        advice = f". It is {name} with the adapter of {adapter.name} merged in{advice}"
    return f"Imported {description.parameter_count():,} parameters into {output}, as a model for {card.task}{advice}"


@contextmanager
def _about(name: str) -> Iterator[None]:
    """A family's refusal says what the model has, and not which model it is."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{name} {error}" if str(error).startswith("has ") else str(error)) from None


def _family_of(theirs: HfConfig, candidates: list[Family]) -> Family:
    by_type = {model_type: family for family in candidates for model_type in family.model_types}
    if (family := by_type.get(str(theirs.get("model_type")))) is None:
        raise refusal("model_type", theirs.get("model_type"), list(by_type))
    if "quantization_config" in theirs:
        raise UserError("has a quantization_config, and only weights of 16 or 32 bits can be imported")
    return family


def _precision(theirs: HfConfig) -> str:
    """Only weights that were saved in bf16 show that the model was trained in it."""
    return "bf16" if theirs.get("dtype", theirs.get("torch_dtype")) == "bfloat16" else "fp32"


def _labels(theirs: HfConfig) -> list[str]:
    by_id = {int(id_): label for id_, label in theirs.get("id2label", {0: "LABEL_0", 1: "LABEL_1"}).items()}
    if len(by_id) < 2:
        raise refusal("num_labels", len(by_id), ["2 or more"])
    return [str(by_id[id_]) for id_ in sorted(by_id)]


def _tokenizer_and_its_use(
    source: Path, family: Family, theirs: HfConfig, model: ModelSpec, rows: int
) -> tuple[bytes, HfConfig]:
    """Our file of it, and the keys of the model's card that depend on it."""
    if (source / OWN_TOKENIZER).exists():
        return (source / OWN_TOKENIZER).read_bytes(), {}
    bundle = read_tokenizer(source, rows, family.specials, family.has_t5s_tokenizer)
    generation = read_json(source / "generation_config.json", if_there=True) or theirs
    vocabulary, specials = bundle.conventions.vocabulary, bundle.conventions.specials
    for role in {"eos", model.start_token} & {"eos", "pad", "bos"} if model.decoder_layers else ():
        if (id_ := bundle.their_ids.get(specials.get(role, ""))) != theirs.get(f"{role}_token_id", id_):
            raise refusal(f"{role}_token_id", theirs[f"{role}_token_id"], [f"its tokenizer's {id_}"])
    banned = [ids[0] for ids in generation.get("bad_words_ids") or () if len(ids) == 1]
    suppressed = [vocabulary[id_] for id_ in [*banned, *(generation.get("suppress_tokens") or ())] if id_ < rows]
    frames = family.frames(bundle, theirs | generation) | {"suppressed": [*filter(None, suppressed)]}
    conventions = bundle.conventions.model_copy(update=frames)

    # A model of many languages that was fine-tuned for one pair says which.
    config, starts = bundle.json("tokenizer_config.json"), ("forced_bos_token_id", "decoder_start_token_id")
    forced = [vocabulary[id_] for key in starts if (id_ := generation.get(key)) is not None and id_ < rows]
    target = next((code for code in forced if code in conventions.languages), None)
    found = {
        "tokenizer": "huggingface",
        "decode": our_decode(generation, model, len(conventions.before[1])) if model.decoder_layers else {},
        "source_lang": (target and config.get("src_lang")) or config.get("source_lang"),
        "target_lang": target or config.get("target_lang"),
        "tags": [tag for tag in conventions.tags if tag.startswith(">>")],
    }
    return Bundle(bundle.files, conventions).content(), found
