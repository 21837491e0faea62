"""Text as people write it, on its way through a model that knows only plain sentences.

Enter at `RealText.translate` in `lines.py`, and read that file first. It has `markup.py` divide each line into
sentences, with their tags, links and placeholders set aside, translates those, and puts the line together again.
`glossary.py` finds the terms whose translation is prescribed.
"""
