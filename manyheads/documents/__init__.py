"""Text as people write it, on its way through a model that knows only plain sentences.

Read `passages.py` first, for the words that the rest uses. A reader in `formats/` turns a file into passages, and
`strings/` finds the placeholders and tags within each. Enter at `RealText.translate` in `real_text.py`. It divides them
into sentences (`sentences.py`), has those translated (`attempts.py`) with their terms (`glossary.py`, `terms.py`), puts
their tags back by the word alignment (`placement.py`), and writes each passage as its file spells it.
"""
