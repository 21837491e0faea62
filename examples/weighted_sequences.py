"""A loss over whole sequences, each of which counts as much as a column of the corpus says.

The training corpus is a table with a column headed `weight`, such as a score of each translation's quality:

    manyheads run tiny task=examples.weighted_sequences:WeightedTranslation data.source_lang=en data.target_lang=de \\
        data.train.0.path=weighted.tsv data.valid=100
"""

from torch import Tensor

import manyheads


class WeightedSequences(manyheads.Loss):
    """The negative log-probability of each whole target, times its weight, as a mean over the step's examples."""

    mean_over = "examples"

    def __call__(self, output: manyheads.Output) -> Tensor:
        return -(output.array("weight") * output.sequence_log_probabilities()).sum()


class WeightedTranslation(manyheads.TranslationTask):
    """Translation, whose training examples also carry their row's weight."""

    training_columns = ("weight",)
    defaults = {"train": {"loss": f"{__name__}:WeightedSequences"}}
