"""Translation, scored by sacreBLEU."""

from manyheads.tasks.sequence_to_sequence import SequenceToSequence


class TranslationTask(SequenceToSequence):
    command = "translate"
    accepts = {*SequenceToSequence.accepts, "data.both_directions", "data.target_tags", "data.augment", "direction"}
    accepts |= {"translated_by", *(f"data.clean.{key}" for key in ("language", "script", "numbers", "score"))}
    needs = ("train", "source_lang", "target_lang")
    nouns = ("sentence", "source", "translation")
