"""Translation, scored by sacreBLEU."""

from manyheads.tasks.sequence_to_sequence import SequenceToSequence


class Translation(SequenceToSequence):
    command = "translate"
    accepts = {*SequenceToSequence.accepts, "data.both_directions", "data.target_tags", "direction"}
    needs = ("train", "source_lang", "target_lang")
    nouns = ("sentence", "source", "translation")
