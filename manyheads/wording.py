"""Small pieces of messages."""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def shortened(text: str, most: int = 60) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def some_lines(details: dict[int, str], total: int, first_line: int) -> str:
    """A count and an example. `details` are by place among `total` lines, of which the first has this number."""
    example = f"line {first_line + min(details)} ({details[min(details)]})"
    return (
        example
        if total == 1
        else f"{len(details):,} of lines {first_line} to {first_line + total - 1}, such as {example}"
    )
