"""The syntax within a string: placeholders, ICU messages, tags, and the words that are not language.

Enter at `text_from` and `segment_from` in `parser.py`, and read that file first. It takes its tokens from `lexer.py`,
and leaves ICU's arguments to `icu.py`. `spelling.py` writes a translation, and makes sure that it has the same syntax.
"""
