"""Small pieces of messages, and what is done to any text before it is shown."""

import re

HIDDEN = "***"

# These find addresses within any text, such as a library's error. A password may hold a slash or an at sign.
_CREDENTIALS = re.compile(r'(?<=://)[^\s/@":]*:[^\s"]{0,2000}(?=@)|(?:(?<=http://)|(?<=https://))[^\s/@"]+(?=@)')
_QUERY = re.compile(r'(://[^\s"?]{0,2000}\?)[^\s"]+')
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the line feed


def without_secrets(text: str) -> str:
    """Hide the credentials and the query of each address in the text, since either may hold a password or a token."""
    return _QUERY.sub(rf"\1{HIDDEN}", _CREDENTIALS.sub(HIDDEN, text))


def printable(text: str) -> str:
    """Return the text with its control characters, which a terminal would obey, spelled out as `\\x1b` is."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def safe_to_show(text: str) -> str:
    """Return the text as it may go to a terminal or a log: with no secrets, and no control characters."""
    return printable(without_secrets(text))


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 line` or `1,200 lines`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def shortened(text: str, most: int = 60) -> str:
    """Return the text without its secrets, and cut to `most` characters with an ellipsis if it is longer."""
    text = without_secrets(text)  # a cut address could no longer be told for one
    return text if len(text) <= most else f"{text[: most - 3]}..."


def some_lines(details: dict[int, str], total: int, first_line: int) -> str:
    """Return a phrase that counts the lines with a problem, and gives the first of them as an example.

    `details` has each one's problem, by its index among `total` lines. The first of those has the number `first_line`.
    """
    index = min(details)
    example = f"line {first_line + index} ({details[index]})"
    if total == 1:
        return example
    return f"{len(details):,} of lines {first_line} to {first_line + total - 1}, such as {example}"


def as_size(count: float) -> str:
    """Return a count of bytes as text in a decimal unit, such as `1.5 GB`."""
    power = min((len(str(int(count))) - 1) // 3, 5)
    return f"{count / 1000**power:.3g} {['bytes', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"
