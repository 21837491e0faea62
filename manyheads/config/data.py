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
    TokenizerChoice,
)
from manyheads.config.corpora import CorpusConfig, Sampled, each_way
from manyheads.config.policy import setting
from manyheads.config.prompts import checked_prompt
from manyheads.config.section import (
    AbsolutePath,
    Count,
    CountOrZero,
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

# No others, and no chains: some of fsspec's file systems run programs, or unpickle what they find.
_STORE_PROTOCOLS = ("s3", "gs", "gcs", "az", "abfs", "http", "https", "file")


ContextSides = Literal["both", "source", "target"]


def _store_address(address: str) -> str:
    """Return the address of an object store in one spelling, or refuse one that is not safe to open."""
    address = with_quoted_credentials(address)
    if address.partition("://")[0] not in _STORE_PROTOCOLS or "://" not in address or "::" in address:
        raise ValueError(
            f"data.store={address} must be one address of {', '.join(_STORE_PROTOCOLS)}: s3://bucket/folder"
        )
    return with_ending(address, "")


def _without_nulls(sets: Any) -> Any:
    """Return the test sets without those set to `null`, which takes away an inherited one, or all."""
    if isinstance(sets, dict):
        return {name: entry for name, entry in sets.items() if entry is not None}
    return {} if sets is None else sets


class ScoreFilter(Section):
    """The filter that leaves out the pairs which another model finds unlikely."""

    by: AbsolutePath = setting(..., "The config or the model that scores the pairs.", by_content=True)
    least: Annotated[float, Field(lt=0)] = setting(
        -6.0, "The lowest mean log-probability of a target's tokens that is kept."
    )


class AugmentConfig(Section):
    """The shares of the training pairs that get a changed copy."""

    case: Fraction = setting(0.0, "The share of the pairs that get a copy in another letter case.")
    typos: Fraction = setting(0.0, "The share of the pairs that get a copy with a typing mistake in its source.")
    copies: Fraction = setting(
        0.0, "The share of the pairs that get a copy with the same made-up name, code or number on both sides."
    )
    terms: Fraction = setting(
        0.0, "The share of the pairs that get a copy with words of its target marked as terms after its source."
    )


class CleanConfig(Section):
    """The filters that leave training pairs out."""

    max_ratio: Annotated[float, Field(gt=1)] | None = setting(
        3.0, "Leave out a pair whose lengths are further than this factor from `length_ratio`."
    )
    copies: bool = setting(True, "Leave out a pair whose two sides are the same.")
    duplicates: bool = setting(True, "Keep only one of each repeated pair.")
    overlap: bool = setting(True, "Leave out a pair that shares a sentence with a validation or test set.")
    language: bool = setting(False, "Leave out a pair whose text is in another language.", needs_task=True)
    script: bool = setting(False, "Leave out a pair whose text is in another script.", needs_task=True)
    numbers: bool = setting(False, "Leave out a pair whose sides have different numbers.", needs_task=True)
    score: ScoreFilter | None = setting(None, "Leave out the pairs that another model finds unlikely.", needs_task=True)


def _kind_of_validation(value: Any) -> str:
    """Return which of its three forms `data.valid` has."""
    if isinstance(value, list):
        return "<several>"
    return "<count>" if str(value).lstrip("-").isdigit() else "<corpus>"


def _as_several_if_both_ways(valid: Any) -> Any:
    """Return a validation set for both directions as a list of two."""
    return each_way([valid]) if getattr(valid, "direction", None) == "both" else valid


def _tests_each_way(sets: dict[str, Any]) -> dict[str, Any]:
    """Return the test sets with each one for both directions as two, the second named `NAME-reversed`."""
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
    """The corpora, and how they are prepared and mixed."""

    source_lang: str | None = setting(
        None, "The code of the source language. Translation needs it here or on each corpus.", affects_data=True
    )
    target_lang: str | None = setting(
        None, "The code of the target language, which also chooses the tokeniser of BLEU.", affects_data=True
    )
    train: _Corpora = setting(
        [],
        "A list of corpora. When you continue a run, the files may have moved, but their content must be the same.",
        on_resume="phase",
        by_content=True,
    )
    valid: _Validation | None = setting(
        None,
        "The validation corpus, a list of them, or a number of training pairs to hold out for validation.",
        by_content=True,
    )
    test: Annotated[dict[FileName, CorpusConfig], BeforeValidator(_without_nulls), AfterValidator(_tests_each_way)] = (
        setting({}, "Test corpora, each under a name of your choice.", on_resume="free")
    )
    clean: CleanConfig = setting(CleanConfig(), "The filters that leave training pairs out.", affects_data=True)
    augment: AugmentConfig = setting(
        AugmentConfig(), "The shares of the training pairs that get a changed copy.", affects_data=True, needs_task=True
    )
    length_ratio: PositiveFloat | Literal["auto"] = setting(
        "auto",
        "The tokens of a usual target for each of its source's, from which `clean.max_ratio` is counted.",
        affects_data=True,
        formerly=1.0,
    )
    check_languages: bool = setting(True, "Refuse a corpus whose text contradicts its languages.", on_resume="free")
    max_lost: Annotated[float, Field(ge=0, le=1)] = setting(
        0.5,
        "`prepare` refuses data that would lose more than this share of its text. 1 allows any loss.",
        on_resume="free",
    )
    temperature: PositiveFloat = setting(
        1.0, "Above 1, smaller corpora are seen more often.", on_resume="phase", affects_data=True
    )
    pair_temperature: PositiveFloat = setting(
        1.0, "Above 1, smaller pairs of languages are seen more often.", on_resume="phase", affects_data=True
    )
    target_tags: bool = setting(
        False,
        "Put a tag such as `<2de>` before each source, to name its target's language.",
        affects_data=True,
        needs_task=True,
    )
    prefix: str | None = setting(
        None, "Text that goes before every source sentence.", affects_data=True, needs_task=True
    )
    prompt: Annotated[str, AfterValidator(checked_prompt)] | None = setting(
        None,
        "For a language model, the text that each source goes into, with `{source}`, `{source_language}` and "
        "`{target_language}`. A run that starts from one gets the task's own by default.",
        affects_data=True,
        needs_task=True,
    )
    chat: bool | Literal["auto"] = setting(
        "auto",
        "Whether the prompt is a user's message in the chat template. With `auto` it is if the tokenizer has one.",
        affects_data=True,
        needs_task=True,
    )
    context: CountOrZero = setting(
        0,
        "For translation, the most tokens of the sentences before it in its document that a source carries.",
        affects_data=True,
        needs_task=True,
    )
    context_sides: ContextSides = setting(
        "both", "Whether a context has the earlier sources, their translations, or both.", affects_data=True
    )
    context_share: Annotated[float, Field(gt=0, le=1)] = setting(
        0.5, "The share of a document's sentences that are trained with their context.", affects_data=True
    )
    subword_dropout: Fraction = setting(
        0.0,
        "The chance that a piece is split in training. Runs that share data may differ in it.",
        on_resume="phase",
        applied_in_loading=True,
        needs_task=True,
    )
    both_directions: NonNegativeFloat = setting(
        0.0,
        "For translation, the epochs at the start in which the model learns both directions. Runs that share data "
        "may differ in it.",
        applied_in_loading=True,
        needs_task=True,
    )
    short_first: CountOrZero = setting(
        0,
        "The count of short examples that come before the first epoch. Runs that share data may differ in it.",
        applied_in_loading=True,
    )
    labels: Annotated[list[str], Field(min_length=1)] | None = setting(
        None,
        "The list of labels, for `classification` and `tagging`. By default they are those of the training data.",
        affects_data=True,
        needs_task=True,
    )
    mask_rate: Annotated[float, Field(gt=0, lt=1)] = setting(
        0.15,
        "The share of tokens that `masked_language_modeling` hides. Runs that share data may differ in it.",
        applied_in_loading=True,
    )
    tokenizer: AbsolutePath | None = setting(
        None, "An existing SentencePiece model or `tokenizer.json` to use, so that none is learnt.", by_content=True
    )
    vocab_size: Annotated[int, Field(gt=0, le=limits.MOST_PIECES)] = setting(
        37000, "The number of pieces in the vocabulary, which both languages share.", affects_vocabulary=True
    )
    vocab_type: TokenizerChoice = setting(
        TokenizerChoice(),
        "The kind of tokenizer: `bpe`, `unigram` or your own class. It becomes `huggingface` with a "
        "`tokenizer.json` or an imported model.",
        affects_vocabulary=True,
    )
    vocab_sample: Count = setting(
        500_000,
        "The most pairs that the vocabulary is learnt from. `unigram` takes minutes for this many.",
        affects_vocabulary=True,
    )
    character_coverage: Annotated[float, Field(ge=0.98, le=1)] | Literal["auto"] = setting(
        "auto",
        "The share of the text, from 0.98 to 1, whose characters get a piece each.",
        affects_vocabulary=True,
        formerly=1.0,
    )
    add_characters: bool = setting(
        True, "Give the vocabulary of `train.init_from` the characters that the training text needs.", formerly=False
    )
    max_length: Length = setting(
        256,
        "Training pairs with more tokens on a side, the end token included, are left out. Other tasks divide or cut "
        "a longer text.",
        affects_data=True,
    )
    seed: Seed = setting(
        1,
        "The seed of the shuffle on disk. Runs with different seeds of their own can share their data.",
        affects_data=True,
    )
    dir: AbsolutePath | None = setting(
        None, "Where prepared data lives. By default it is `data` in the run folder.", on_resume="free"
    )
    store: Annotated[str, AfterValidator(_store_address)] | None = setting(
        None, "An address on object storage for the shards.", on_resume="free", is_secret=True
    )

    @property
    def tags(self) -> list[str]:
        """The tags that go before any training source."""
        return sorted({tag for entry in self.train for tag in self.tags_of(entry)})

    @property
    def always_has_a_tag(self) -> bool:
        """Whether every training source has a tag before it."""
        return bool(self.train) and all(map(self.tags_of, self.train))

    @property
    def has_alignments(self) -> bool:
        """Whether any training corpus comes with word alignments."""
        return any(getattr(entry, "alignments", None) for entry in self.train)

    @property
    def longest_source(self) -> int:
        """The most tokens in a training source, with its context."""
        return self.max_length + self.context

    def tags_of(self, entry: CorpusConfig) -> list[str]:
        """Return the tags that go before each source of this corpus."""
        tags = []
        if self.target_tags:
            tags.append(f"<2{self.languages_of(entry)[1]}>")
        if entry.tag:
            tags.append(entry.tag)
        return tags

    def languages_of(self, entry: CorpusConfig) -> tuple[str | None, str | None]:
        """Return the languages of this corpus's source and target, as the model gets them."""
        first = entry.source_lang or self.source_lang
        second = entry.target_lang or self.target_lang
        return (second, first) if entry.direction == "reverse" else (first, second)

    @property
    def languages(self) -> tuple[str | None, str | None]:
        """The source and target languages that the model takes when it is told none."""
        pairs = [self.languages_of(entry) for entry in self.train]
        own = (self.source_lang, self.target_lang)
        return own if own in pairs or not pairs else pairs[0]

    @property
    def validation_sets(self) -> list[CorpusConfig]:
        """The corpora for validation. There are none here if it is held out of the training data."""
        if isinstance(self.valid, list):
            return self.valid
        return [self.valid] if isinstance(self.valid, Section) else []

    @property
    def corpora(self) -> list[CorpusConfig]:
        """The corpora for training, for validation and for testing."""
        return [*self.train, *self.validation_sets, *self.test.values()]

    @property
    def unmixed(self) -> Self:
        """This section without the settings that only say how often each stored example is seen."""
        train = [entry.model_copy(update={"weight": 1.0}) for entry in self.train]
        return self.model_copy(update={"train": train, "temperature": 1.0, "pair_temperature": 1.0})

    @model_validator(mode="before")
    @classmethod
    def _knows_its_tokenizer(cls, values: Any) -> Any:
        """Set `vocab_type` for a given tokenizer.json or an imported model's tokenizer."""
        given = values.get("tokenizer") if isinstance(values, dict) else None
        if not isinstance(given, str | Path) or values.get("vocab_type", "bpe") not in ("bpe", "unigram"):
            return values
        is_theirs = Path(given).suffix.lower() == ".json" or is_zipfile(with_home(given))
        return values | {"vocab_type": "huggingface"} if is_theirs else values

    @model_validator(mode="after")
    def _held_out_sets_stay_whole(self) -> Self:
        tests = ((f"test.{name}", test) for name, test in self.test.items())
        for key, corpus in (*(("valid", each) for each in self.validation_sets), *tests):
            in_use = (getattr(corpus, name, None) for name in ("skip_ragged_rows", "translated_by", "alignments"))
            if isinstance(corpus, Sampled):
                raise ValueError(f"data.{key}: sampled_by is for training corpora only")
            if any(in_use) or corpus.weight != 1:
                raise ValueError(
                    f"data.{key}: weight, skip_ragged_rows, translated_by and alignments are for training corpora only"
                )
        return self

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.target_tags and not all(self.languages_of(corpus)[1] for corpus in self.corpora):
            raise ValueError("data.target_tags needs a target_lang for each corpus")
        if self.both_directions and (self.prefix or self.tags):
            raise ValueError("data.both_directions would put the prefix or a tag in the targets: use one or the other")
        if self.both_directions and self.augment.terms:
            raise ValueError("data.both_directions would put the marked terms in the targets: use one or the other")
        if self.both_directions and self.context:
            raise ValueError("data.both_directions would put the context in the targets: use one or the other")
        if self.has_alignments and (self.both_directions or self.subword_dropout):
            raise ValueError("data.both_directions and data.subword_dropout move the tokens that `alignments` link")
        if self.prompt and (self.both_directions or self.subword_dropout):
            raise ValueError("data.both_directions and data.subword_dropout would move the tokens of data.prompt")
        if self.chat is True and not self.prompt:
            raise ValueError("data.chat needs data.prompt, the user's message")
        if self.labels and len(set(self.labels)) < len(self.labels):
            raise ValueError("data.labels has a label twice")
        return self
