"""The size of a run's vocabulary, whether or not its data is prepared yet."""

import tempfile
from pathlib import Path

from manyheads.config.schema import Config
from manyheads.data.tokenizers.base import TOKENIZER_FILE


def expected_vocab_size(config: Config) -> int:
    """Return the size of the tokenizer that the run has or is given, and otherwise the size that it will learn."""
    data = config.data
    prepared = config.data_dir / TOKENIZER_FILE
    if prepared.exists():
        return len(data.vocab_type.build(prepared, False))
    if data.tokenizer is None:
        return data.vocab_size
    with tempfile.TemporaryDirectory() as scratch:  # adopting it may add special tokens
        adopted = Path(scratch, TOKENIZER_FILE)
        adopted.write_bytes(data.vocab_type.cls.adopt(data.tokenizer))
        return len(data.vocab_type.build(adopted, False))
