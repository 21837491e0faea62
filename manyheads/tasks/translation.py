"""Translation, scored by sacreBLEU."""

from manyheads.config.resolved import DataSpec
from manyheads.data.task_data import Nouns
from manyheads.errors import UserError
from manyheads.tasks.sequence_to_sequence import SequenceToSequence


class TranslationTask(SequenceToSequence):
    command = "translate"
    accepts = {*SequenceToSequence.accepts, "data.both_directions", "data.target_tags", "data.augment", "direction"}
    accepts |= {"translated_by", *(f"data.clean.{key}" for key in ("language", "script", "numbers", "score"))}
    nouns = Nouns(row="sentence", example="pair", input="source", answer="translation")

    @classmethod
    def check_can_prepare(cls, data: DataSpec) -> None:
        needs = f"A config for {data.task} needs data.train, source_lang, target_lang"
        if not data.train:
            raise UserError(f"data.train is not set. {needs}")
        for key in ("source_lang", "target_lang"):
            if not (getattr(data, key) or all(getattr(corpus, key) for corpus in data.corpora)):
                raise UserError(f"data.{key} is not set. {needs}")
