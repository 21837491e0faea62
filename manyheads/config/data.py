"""The `data` section of a config."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zipfile import is_zipfile

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    Tag,
    model_validator,
)

from manyheads.config import limits
from manyheads.config.choice import (
    TaskChoice,
    TokenizerChoice,
)
from manyheads.config.corpora import CorpusConfig, OneFile, Synthetic, Translated, each_way
from manyheads.config.section import (
    AbsolutePath,
    Count,
    FileName,
    Fraction,
    Length,
    Section,
    Seed,
    as_list,
    with_ending,
    with_home,
    with_quoted_credentials,
)
from manyheads.wording import plural

# No others, and no chains: some of fsspec's file systems run programs, or unpickle what they find.
_STORE_PROTOCOLS = ("s3", "gs", "gcs", "az", "abfs", "http", "https", "file")


def _store_address(address: str) -> str:
    address = with_quoted_credentials(address)
    if address.partition("://")[0] not in _STORE_PROTOCOLS or "://" not in address or "::" in address:
        raise ValueError(
            f"data.store={address} must be one address of {', '.join(_STORE_PROTOCOLS)}: s3://bucket/folder"
        )
    return with_ending(address, "")


def _without_nulls(sets: Any) -> Any:
    """`null` takes away one that is inherited, or all."""
    if isinstance(sets, dict):
        return {name: entry for name, entry in sets.items() if entry is not None}
    return {} if sets is None else sets


class ScoreFilter(Section):
    by: AbsolutePath  # a config, or a model
    least: Annotated[float, Field(lt=0)] = -6.0  # the mean log-probability of a target's tokens


class AugmentConfig(Section):
    case: Fraction = 0.0
    typos: Fraction = 0.0
    copies: Fraction = 0.0


class CleanConfig(Section):
    max_ratio: Annotated[float, Field(gt=1)] | None = 3.0
    copies: bool = True
    duplicates: bool = True
    overlap: bool = True
    language: bool = False
    script: bool = False
    numbers: bool = False
    score: ScoreFilter | None = None


def _kind_of_validation(value: Any) -> str:
    return "<several>" if isinstance(value, list) else "<count>" if str(value).lstrip("-").isdigit() else "<corpus>"


def _as_several_if_both_ways(valid: Any) -> Any:
    return each_way([valid]) if getattr(valid, "direction", None) == "both" else valid


def _tests_each_way(sets: dict[str, Any]) -> dict[str, Any]:
    return {
        key: entry
        for name, given in sets.items()
        for key, entry in zip((name, f"{name}-reversed"), each_way([given]), strict=False)
    }


_Corpora = Annotated[list[CorpusConfig], BeforeValidator(as_list), AfterValidator(each_way)]
_Validation = Annotated[
    Annotated[CorpusConfig, Tag("<corpus>")] | Annotated[_Corpora, Tag("<several>")] | Annotated[Count, Tag("<count>")],
    Discriminator(_kind_of_validation),
    AfterValidator(_as_several_if_both_ways),
]


class DataConfig(Section):
    task: TaskChoice = Field(TaskChoice(), exclude=True)  # a copy of the config's
    source_lang: str | None = None
    target_lang: str | None = None
    train: _Corpora = []
    valid: _Validation | None = None
    test: Annotated[dict[FileName, CorpusConfig], BeforeValidator(_without_nulls), AfterValidator(_tests_each_way)] = {}
    clean: CleanConfig = CleanConfig()
    augment: AugmentConfig = AugmentConfig()
    length_ratio: PositiveFloat | Literal["auto"] = "auto"  # of a usual target to its source, in tokens
    check_languages: bool = True
    max_lost: Annotated[float, Field(ge=0, le=1)] = 0.5
    temperature: PositiveFloat = 1.0
    pair_temperature: PositiveFloat = 1.0
    target_tags: bool = False
    prefix: str | None = None
    subword_dropout: Fraction = 0.0
    both_directions: NonNegativeFloat = 0.0  # epochs
    labels: Annotated[list[str], Field(min_length=1)] | None = None
    mask_rate: Annotated[float, Field(gt=0, lt=1)] = 0.15
    tokenizer: AbsolutePath | None = None
    vocab_size: Annotated[int, Field(gt=0, le=limits.MOST_PIECES)] = 37000
    vocab_type: TokenizerChoice = TokenizerChoice()
    character_coverage: Annotated[float, Field(ge=0.98, le=1)] | Literal["auto"] = "auto"
    add_characters: bool = True  # to the vocabulary of `train.init_from`
    max_length: Length = 256
    seed: Seed = 1
    dir: AbsolutePath | None = None
    store: Annotated[str, AfterValidator(_store_address)] | None = None
    from_models: Path = Field(Path(), exclude=True)  # the folder for what other models make of the corpora

    @property
    def tags(self) -> list[str]:
        return sorted({tag for entry in self.train for tag in self.tags_of(entry)})

    @property
    def always_has_a_tag(self) -> bool:
        return bool(self.train) and all(map(self.tags_of, self.train))

    def tags_of(self, entry: Any) -> list[str]:
        return [f"<2{self.languages_of(entry)[1]}>"] * self.target_tags + [entry.tag] * bool(entry.tag)

    def languages_of(self, entry: Any) -> tuple[str | None, str | None]:
        """Of the source and the target, as the model gets them."""
        first, second = entry.source_lang or self.source_lang, entry.target_lang or self.target_lang
        return (second, first) if entry.direction == "reverse" else (first, second)

    @property
    def languages(self) -> tuple[str | None, str | None]:
        """Those that the model takes when it is told none."""
        pairs, own = list(map(self.languages_of, self.train)), (self.source_lang, self.target_lang)
        return own if own in pairs or not pairs else pairs[0]

    @property
    def validation_sets(self) -> list[Any]:
        """There are none here if they are held out of the training data."""
        return self.valid if isinstance(self.valid, list) else [self.valid] if isinstance(self.valid, Section) else []

    @property
    def unmixed(self) -> Self:
        """Without the settings that only say how often each stored example is seen."""
        train = [entry.model_copy(update={"weight": 1.0}) for entry in self.train]
        return self.model_copy(update={"train": train, "temperature": 1.0, "pair_temperature": 1.0})

    @model_validator(mode="before")
    @classmethod
    def _knows_its_tokenizer(cls, values: Any) -> Any:
        """A tokenizer.json, or an imported model's tokenizer, is no SentencePiece model."""
        given = values.get("tokenizer") if isinstance(values, dict) else None
        if not isinstance(given, str | Path) or values.get("vocab_type", "bpe") not in ("bpe", "unigram"):
            return values
        is_theirs = Path(given).suffix.lower() == ".json" or is_zipfile(with_home(given))
        return values | {"vocab_type": "huggingface"} if is_theirs else values

    @model_validator(mode="after")
    def _held_out_sets_stay_whole(self) -> Self:
        tests = ((f"test.{name}", test) for name, test in self.test.items())
        for key, corpus in (*(("valid", each) for each in self.validation_sets), *tests):
            if getattr(corpus, "skip_ragged_rows", False) or corpus.weight != 1 or isinstance(corpus, Translated):
                raise ValueError(
                    f"data.{key}: weight, skip_ragged_rows and translated_by are for training corpora only"
                )
        return self

    @model_validator(mode="after")
    def _suits_the_task(self) -> Self:
        corpora = [*self.train, *self.validation_sets, *self.test.values()]
        task = self.task.cls
        needed = len(task.roles)
        for corpus in corpora:
            if isinstance(corpus, OneFile) and corpus.columns and len(corpus.columns) < needed:
                raise ValueError(
                    f"columns={corpus.columns} must name the source's column and then the target's or the label's"
                    if needed <= 2
                    else f"columns={corpus.columns} must name these in turn: {', '.join(task.roles)}"
                )
            if not task.target_is_text and len(getattr(corpus, "columns", None) or ()) > needed:
                raise ValueError(f"task={self.task} reads {plural(needed, 'column')}, and `columns` names more")
            if not isinstance(corpus, OneFile | Synthetic) and task.reads_one_file:
                raise ValueError(
                    f"task={self.task} reads one file: give it as `path`, and not as `source` and `target`"
                )
        used = {
            f"data.{key}": getattr(self, key)
            for key in ("prefix", "labels", "subword_dropout", "both_directions", "target_tags")
        } | {key: any(getattr(corpus, key, None) for corpus in corpora) for key in ("tag", "synthetic", "documents")}
        used |= {f"data.clean.{key}": getattr(self.clean, key) for key in ("language", "script", "numbers", "score")}
        used["data.augment"] = self.augment != AugmentConfig()
        used["translated_by"] = any(isinstance(corpus, Translated) for corpus in corpora)
        used["direction"] = any(corpus.direction != "forward" for corpus in corpora)
        for key, is_used in used.items():
            if is_used and key not in task.accepts:
                raise ValueError(f"{key if '.' in key else f'a corpus with `{key}`'} is not for task={self.task}")
        if self.target_tags and not all(self.languages_of(corpus)[1] for corpus in corpora):
            raise ValueError("data.target_tags needs a target_lang for each corpus")
        if self.both_directions and (self.prefix or self.tags):
            raise ValueError("data.both_directions would put the prefix or a tag in the targets: use one or the other")
        if self.labels and len(set(self.labels)) < len(self.labels):
            raise ValueError("data.labels has a label twice")
        return self
