"""`manyheads import`: a model of transformers as a model folder, a tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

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
from manyheads.interop.generation import decode_from_hf
from manyheads.interop.hf_files import SMALL_FILES, Tensors, fetch, read_json
from manyheads.interop.weights import fused, hf_order
from manyheads.model.description import Description, describe
from manyheads.tasks.question_answering import LABELS


class ReadConfig(NamedTuple):
    """All that a config.json of transformers says of its model."""

    family: Family
    hf_config: HfConfig  # with its defaults
    head: str
    labels: list[str]
    model: ModelSpec


def read_config(path: Path, name: str, family_name: str | None = None) -> ReadConfig:
    """Read the config.json of the model `name`, or refuse one that no family matches."""
    hf_config = read_json(path)
    with _about(name):
        family = _family_of(hf_config, families(family_name))
        hf_config = family.filled_in(hf_config)
        head = family.head(hf_config)
        settings = family.model_from_hf(hf_config)
        labels = _labels_for(head, hf_config)
    model = validate(ModelSpec, {"labels": len(labels)} | settings, f"{name}/config.json")
    return ReadConfig(family, hf_config, head, labels, model)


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
        family, hf_config, head, labels, model = read_config(
            fetch(name, ["config.json"]) / "config.json", name, family_name
        )
        chosen_task = validate(TaskChoice, {"name": task}, "--task") if task else None
        if chosen_task and head_of(chosen_task, model) != head:
            raise UserError(f"{name} has a head for {task_with(head)}, which does not suit --task {task}")
        source = fetch(name, SMALL_FILES)
        if adapter:
            tensors: Tensors = AdaptedTensors(name, family.prefix, family.aliases, adapter)
        else:
            tensors = Tensors(name, family.prefix, family.aliases)
        with _about(name):
            model = family.completed(model, tensors)
            side = "source" if model.encoder_layers else "target"
            rows = len(family.read(tensors, model, f"embeddings.{model.matrix_of(side)}.weight"))
            tokenizer, from_tokenizer = _tokenizer_and_its_use(source, family, hf_config, model, rows)
        (folder / TOKENIZER_FILE).write_bytes(tokenizer)
        values: dict[str, object] = {"task": task_with(head), "labels": labels, "precision": _precision(hf_config)}
        values |= from_tokenizer
        if from_tokenizer:
            model = family.with_tokenizer(model, Bundle.read(tokenizer))
        values |= hf_config.get(OWN_KEY, {})
        values |= {"model": model, "vocab_size": rows, "tokenizer_sha256": sha256_of_file(folder / TOKENIZER_FILE)}
        values |= {"steps": [], "trained_to": 0}
        if chosen_task:
            values |= _for_task(chosen_task, model, values)
        if prefix:
            values["prefix"] = prefix
        card = validate(ModelCard, values, name)
        description = describe(model, rows)
        order = hf_order(card.tokenizer.build(folder / TOKENIZER_FILE, False))
        try:
            _write_weights(folder, family, tensors, model, description, order)
        except ValueError as error:
            raise UserError(f"{name}: the weights do not have the sizes that config.json gives: {error}") from None
        if adapter:
            adapter.check_all_is_used()
        card.write(folder / MODEL_FILE)
    task_is_a_guess = head == "SequenceClassification" and not (task or OWN_KEY in hf_config)
    advice = ". If it compares two texts, import it with --task pair_classification" if task_is_a_guess else ""
    if adapter:
        advice = f". It is {name} with the adapter of {adapter.name} merged in{advice}"
    return f"Imported {description.parameter_count():,} parameters into {output}, as a model for {card.task}{advice}"


def _for_task(task: TaskChoice, model: ModelSpec, card: HfConfig) -> HfConfig:
    """Return the keys of a card that `--task` changes. A language model gets that task's prompt and its decoding."""
    if not model.for_task(task).is_prompted or task == str(card["task"]):
        return {"task": task.name}
    defaults = task.cls.defaults
    prompt = task.cls.default_prompt or defaults.get("data", {}).get("prompt")
    has_prompts = card.get("tokenizer") == "huggingface"
    return {"task": task.name, "prompt": prompt if has_prompts else None, "decode": defaults.get("decode", {})}


def _write_weights(
    folder: Path, family: Family, tensors: Tensors, model: ModelSpec, description: Description, order: list[int]
) -> None:
    """Write the model's parameters, and then what the family keeps beside them. A wrong shape raises a ValueError."""
    parameters = fused(description, partial(family.read, tensors, model), order)
    kept = (TensorShard(key, array.shape, 0, array.ravel()) for key, array in family.kept(tensors, model) if array.size)
    write_index(folder, WEIGHTS, [write_tensor_shards(folder, WEIGHTS, 0, chain(parameters, kept))])


@contextmanager
def _about(name: str) -> Iterator[None]:
    """Put the model's name before a refusal that begins with "has".

    A family's refusal says what the model has, and not which model it is.
    """
    try:
        yield
    except UserError as error:
        raise UserError(f"{name} {error}" if str(error).startswith("has ") else str(error)) from None


def _family_of(hf_config: HfConfig, candidates: list[Family]) -> Family:
    """Return the family of a config's `model_type`. Refuse an unknown type, and a quantised model."""
    by_type = {model_type: family for family in candidates for model_type in family.model_types}
    if (family := by_type.get(str(hf_config.get("model_type")))) is None:
        raise refusal("model_type", hf_config.get("model_type"), list(by_type))
    if "quantization_config" in hf_config:
        raise UserError("has a quantization_config, and only weights of 16 or 32 bits can be imported")
    return family


def _precision(hf_config: HfConfig) -> str:
    """Return the precision that the model is taken to have been trained in.

    Only weights that were saved in bf16 show that the model was trained in it.
    """
    return "bf16" if hf_config.get("dtype", hf_config.get("torch_dtype")) == "bfloat16" else "fp32"


def _labels_for(head: str, hf_config: HfConfig) -> list[str]:
    """Return the labels of a model with this kind of head. One whose outputs are tokens has none."""
    if "Classification" in head:
        return _classifier_labels(hf_config)
    return list(LABELS) if head == "QuestionAnswering" else []


def _classifier_labels(hf_config: HfConfig) -> list[str]:
    """Return a classifier's labels in the order of their ids. Refuse fewer than two."""
    by_id = {int(id_): label for id_, label in hf_config.get("id2label", {0: "LABEL_0", 1: "LABEL_1"}).items()}
    if len(by_id) < 2:
        raise refusal("num_labels", len(by_id), ["2 or more"])
    return [str(by_id[id_]) for id_ in sorted(by_id)]


def _check_special_ids(bundle: Bundle, hf_config: HfConfig, model: ModelSpec) -> None:
    """Refuse a config whose id for the decoder's start or end token is not its tokenizer's."""
    for role in {"eos", model.start_token} & {"eos", "pad", "bos"}:
        id_ = bundle.hf_ids.get(bundle.conventions.specials.get(role, ""))
        stated = hf_config.get(f"{role}_token_id", id_)
        if id_ not in (stated if isinstance(stated, list) else [stated]):
            raise refusal(f"{role}_token_id", hf_config[f"{role}_token_id"], [f"its tokenizer's {id_}"])


def _tokenizer_and_its_use(
    source: Path, family: Family, hf_config: HfConfig, model: ModelSpec, rows: int
) -> tuple[bytes, HfConfig]:
    """Return the content of the model folder's tokenizer file, and the keys of the model's card that depend on it."""
    if (source / OWN_TOKENIZER).exists():
        return (source / OWN_TOKENIZER).read_bytes(), {}
    bundle = read_tokenizer(source, rows, family.specials, family.has_t5s_tokenizer, family.rowless_tokens)
    generation = read_json(source / "generation_config.json", if_there=True) or hf_config
    vocabulary = bundle.conventions.vocabulary
    if model.decoder_layers:  # a model that chats may list the tokens that end its turns only for generation
        ends = generation.get("eos_token_id")
        _check_special_ids(bundle, hf_config | ({"eos_token_id": ends} if isinstance(ends, list) else {}), model)
    banned = [ids[0] for ids in generation.get("bad_words_ids") or () if len(ids) == 1]
    suppressed = [vocabulary[id_] for id_ in [*banned, *(generation.get("suppress_tokens") or ())] if id_ < rows]
    frames = family.frames(bundle, hf_config | generation) | {"suppressed": [*filter(None, suppressed)]}
    conventions = bundle.conventions.model_copy(update=frames)

    # A model of many languages that was fine-tuned for one pair says which.
    config = bundle.json("tokenizer_config.json")
    starts = ("forced_bos_token_id", "decoder_start_token_id")
    forced_ids = [generation.get(key) for key in starts]
    forced = [vocabulary[id_] for id_ in forced_ids if id_ is not None and id_ < rows]
    target = next((code for code in forced if code in conventions.languages), None)
    card_values = {
        "tokenizer": "huggingface",
        "decode": decode_from_hf(generation, model, len(conventions.before[1])) if model.decoder_layers else {},
        "source_lang": (target and config.get("src_lang")) or config.get("source_lang"),
        "target_lang": target or config.get("target_lang"),
        "tags": [tag for tag in conventions.tags if tag.startswith(">>")],
    }
    return Bundle(bundle.files, conventions).content(), card_values
