"""A custom task with its own metric: put the capitals and punctuation back into text. It needs only plain text.

    manyheads run tiny task=examples.restoration:Restoration data.train.0.path=train.de data.valid=100 \\
        data.vocab_size=600
    echo "der hund sieht die katze" | manyheads predict runs/tiny --import examples.restoration
"""

from collections.abc import Sequence

import manyheads


class ExactMatch(manyheads.Metric):
    scores = ("exact_match",)

    def __call__(self, answers: Sequence[str], references: Sequence[Sequence[str]]) -> dict:
        right = [answer for answer, wanted in zip(answers, references[0], strict=True) if answer == wanted]
        return {"exact_match": 100 * len(right) / len(answers), "signature": "case:mixed|unit:line"}


class Restoration(manyheads.SequenceToSequence):
    class Settings(manyheads.Settings):
        punctuation: str = ".,;:!?"

    roles = ("text",)  # a file has one column
    reads_one_file = True
    accepts = {"data.subword_dropout"}
    metrics = (f"{__name__}:ExactMatch", "chrf")

    def checked(self, place: object, row: tuple[str, ...], labels: object) -> tuple[str, str]:
        """From a row of a file to an input and its target."""
        text = " ".join(row[0].split())
        bare = "".join(character for character in text.lower() if character not in self.settings.punctuation)
        return " ".join(bare.split()), text
