"""Bracketed trees, as in the Penn Treebank, and their linear form.

`(S (NP (DT The) (NN dog)) (VP (VBZ runs)))` has the words `The dog runs` and the symbols `(S (NP DT NN ) (VP VBZ ) )`.
"""

import re
from collections.abc import Iterator, Sequence

from manyheads.data.corpora.inputs import Input, Place, Placed
from manyheads.data.corpora.text import read_lines
from manyheads.errors import UserError
from manyheads.wording import plural

CLOSE = ")"
TOP = "(TOP"
_NESTING = {"(": 1, ")": -1}
_ROOTS = ("", "TOP", "ROOT", "S1")


def read_trees(file: Input, encoding: str | None) -> Iterator[Placed]:
    """Yield each tree's place, and a row of its words and its symbols, without traces and function tags.

    A tree may take several lines.
    """
    tokens: list[tuple[int, str]] = []
    depth = 0
    for number, line in enumerate(read_lines(file, encoding), 1):
        if depth and line.startswith("("):
            break
        if line.startswith("*x*"):  # the LDC's banner
            continue
        for token in re.findall(r"[()]|[^\s()]+", line):
            if not depth and token != "(":
                problem = "has a ) too many" if token == ")" else f"has {token[:40]!r} outside any tree"
                raise UserError(f"{file}, line {number} {problem}")
            tokens.append((number, token))
            depth += _NESTING.get(token, 0)
            if not depth:
                words, symbols = _linearise(file, tokens)
                yield Place(file, f"line {tokens[0][0]}"), (" ".join(words), " ".join(symbols))
                tokens = []
    if depth:
        raise UserError(
            f"{file}, line {tokens[0][0]}: this tree lacks {plural(depth, 'closing bracket')}. "
            "If it goes on over several lines, indent all but its first"
        )


def _linearise(file: Input, tokens: list[tuple[int, str]]) -> tuple[list[str], list[str]]:
    """Return the words and the symbols of one tree, given its tokens with their line numbers.

    Refuse a malformed one.
    """
    words: list[str] = []
    symbols: list[str] = []
    texts = [text for _, text in tokens]
    at = 0
    while at < len(texts):
        match texts[at : at + 4]:
            case [")", *_]:
                at += 1
                if is_open(symbols[-1]):  # it held only traces
                    symbols.pop()
                else:
                    symbols.append(CLOSE)
            case ["(", "(", *_] if not at:
                at += 1
                symbols.append(TOP)
            case ["(", label, "(", *_] if label not in "()":
                symbols.append(TOP if not at and label in _ROOTS else f"({_without_function(label)}")
                at += 2
            case ["(", tag, word, ")"] if tag not in "()" and word not in "()":
                at += 4
                if tag != "-NONE-":
                    words.append(word)
                    symbols.append(tag)
            case _:
                raise UserError(
                    f"{file}, line {tokens[at][0]}: `{' '.join(texts[at : at + 4])[:80]}` is neither (TAG word) nor "
                    "a label before other brackets. A bracket that is a word is written -LRB- or -RRB-"
                )
    if not words:
        raise UserError(f"{file}, line {tokens[0][0]}: this tree has no words")
    return words, _with_one_root(symbols)


def _without_function(label: str) -> str:
    """Return a label without its function tags: NP for NP-SBJ-1, NP=2 and NP|ADVP."""
    return re.split(r"[-=|]", label)[0] or label


def _with_one_root(symbols: list[str]) -> list[str]:
    """Return the symbols under a single root. That is TOP only where it holds several trees, or a bare word."""
    if not is_open(symbols[0]):
        return [TOP, *symbols, CLOSE]
    if symbols[0] == TOP and is_open(symbols[1]):
        depth = 0
        for number, symbol in enumerate(symbols[1:], 1):
            depth += _NESTING.get(symbol[0], 0)
            if not depth:
                return symbols[1:-1] if number == len(symbols) - 2 else symbols
    return symbols


def is_open(symbol: str) -> bool:
    """Return whether a symbol opens a constituent, as `(NP` does."""
    return symbol.startswith("(")


def escaped(word: str) -> str:
    """Return a word with its round brackets spelt as the Penn Treebank does."""
    return word.replace("(", "-LRB-").replace(")", "-RRB-")


def bracketed(words: Sequence[str], symbols: Sequence[str]) -> str:
    """Return the bracketed tree of these words and symbols, on one line and under TOP."""
    coming = iter(words)
    whole = symbols if symbols[0] == TOP else [TOP, *symbols, CLOSE]

    def written(symbol: str) -> str:
        if symbol == CLOSE:
            return symbol
        if is_open(symbol):
            return f" {symbol}"
        return f" ({symbol} {next(coming)})"

    return "".join(written(symbol) for symbol in whole).lstrip()
