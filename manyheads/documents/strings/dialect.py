"""What a file says about the syntax of one of its strings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """The syntax that a string is known to have. By default nothing is known, and so anything may be there."""

    has_markup: bool = True  # tags and Markdown. In a page they have been read already, so what is left is text
    is_printf: bool = False  # every % begins a conversion
    numbers_arguments: bool = False  # its printf takes %2$d
    has_number_sign: bool = False  # it is a branch of an ICU plural, where # is the number
    own_tokens: frozenset[str] = frozenset()  # that look like syntax, but are words of the model's
    depth: int = 0  # of ICU branches


ANY_STRING = Dialect()
PROSE = Dialect(has_markup=False)
