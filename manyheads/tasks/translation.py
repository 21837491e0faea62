"""Translation, scored by sacreBLEU."""

from manyheads.config.resolved import DataSpec
from manyheads.config.schema import Config
from manyheads.data.task_data import Nouns
from manyheads.errors import UserError
from manyheads.tasks.sequence_to_sequence import SequenceToSequence


class TranslationTask(SequenceToSequence):
    """The task of translating a sentence from one language into another."""

    command = "translate"
    default_prompt = "Translate from {source_language} to {target_language}:\n{source}\n"
    accepts = {*SequenceToSequence.accepts, "data.both_directions", "data.target_tags", "data.augment", "direction"}
    accepts |= {"translated_by", *(f"data.clean.{key}" for key in ("language", "script", "numbers", "score"))}
    accepts |= {"alignments", "model.guided_alignment"}
    accepts |= {"data.context", "documents", "document_column", "document_ids"}
    nouns = Nouns(row="sentence", example="pair", input="source", answer="translation")

    @classmethod
    def check(cls, config: Config) -> None:
        if config.data.has_alignments and not config.model.guided_alignment:
            raise ValueError("a corpus's `alignments` need model.guided_alignment, the weight of their loss: try 0.5")
        has_a_teacher = config.train.init_from or any(settings.data.has_alignments for settings in config.after(0))
        if config.model.guided_alignment and config.data.train and not has_a_teacher:
            raise ValueError("model.guided_alignment needs a corpus in data.train that has `alignments`")

    @classmethod
    def check_can_prepare(cls, data: DataSpec) -> None:
        needs = f"A config for {data.task} needs data.train, source_lang, target_lang"
        if not data.train:
            raise UserError(f"data.train is not set. {needs}")
        for key in ("source_lang", "target_lang"):
            if not (getattr(data, key) or all(getattr(corpus, key) for corpus in data.corpora)):
                raise UserError(f"data.{key} is not set. {needs}")
