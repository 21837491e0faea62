"""The template of `data.prompt`: a text with `{source}` in it, and perhaps the names of the languages."""

from string import Formatter

_LANGUAGES = ("source_language", "target_language")


def names_in(prompt: str) -> list[str]:
    """Return the name within each pair of braces of a prompt."""
    return [name for _, name, _, _ in Formatter().parse(prompt) if name is not None]


def checked_prompt(prompt: str) -> str:
    """Return a prompt, or refuse one with anything in its braces but the known names.

    A backslash and an n become a line break, which a command line or single quotes would not make of them.
    """
    try:
        fields = [field[1:] for field in Formatter().parse(prompt) if field[1] is not None]
    except ValueError:
        fields = []
    is_plain = all(name in ("source", *_LANGUAGES) and not (form or change) for name, form, change in fields)
    if not is_plain or [name for name, _, _ in fields].count("source") != 1:
        raise ValueError(
            "data.prompt must have {source} once, and may have {source_language} and {target_language}. The answer "
            "follows it, so it has no {target}. Write any other brace twice"
        )
    return prompt.replace("\\n", "\n")
