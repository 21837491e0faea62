"""SQuAD's JSON, a question a record. The fields are named as in Hugging Face's copies of it."""

from collections.abc import Iterator

from manyheads.data.corpora.inputs import Input
from manyheads.data.corpora.records import Record, json_items
from manyheads.errors import UserError


def squad_questions(file: Input, encoding: str | None) -> Iterator[Record]:
    """Yield a record for each question of a SQuAD file, with its context and its answers' texts and starts."""
    number = 0
    for number, paragraph in enumerate(json_items(file, encoding, "data.item.paragraphs.item"), 1):
        try:
            for place, question in enumerate(paragraph["qas"], 1):
                fields = {"question": question["question"], "context": paragraph["context"]}
                for key in ("text", "answer_start"):
                    fields[f"answers.{key}"] = [answer[key] for answer in question.get("answers", ())]
                yield f"paragraph {number}, question {place}", fields
        except (KeyError, TypeError, AttributeError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else "a field is of another kind"
            raise UserError(f"{file}, paragraph {number} is not as in SQuAD: {problem}") from None
    if not number:
        raise UserError(f"{file} is not as in SQuAD: it has no `data` that lists articles with `paragraphs`")
