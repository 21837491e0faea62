"""Generates the parts of the manual that come from the code. To bring them up to date, run:

    python docs/hooks/reference.py

A page marks such a part with the lines `<!-- generated: NAME ARGUMENT... -->` and `<!-- end of generated -->`.
`GENERATORS[NAME]` is called with the arguments, and the Markdown that it returns goes between those lines. The result
is committed, so that the pages are whole on a git host too. As a MkDocs hook, this file warns of a page that is out
of date, which fails a strict build.
"""

import inspect
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from mkdocs.structure.pages import Page
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from manyheads.cli import main as command_group
from manyheads.config.policy import Policy, policy_of, types_in
from manyheads.config.schema import Config
from manyheads.workflow import combinations

DOCS = Path(__file__).parents[1]
GENERATED_PART = re.compile(r"(?ms)^(<!-- generated: ([^\n]+) -->)\n.*?^(<!-- end of generated -->)$")

log = logging.getLogger("mkdocs.hooks.reference")


def escaped(text: str) -> str:
    """Return plain text as Markdown on one line. What is between backticks stays code, and flags become code."""
    parts = " ".join(text.split()).split("`")
    for index in range(0, len(parts), 2):
        prose = re.sub(r"[*|\\]", r"\\\g<0>", parts[index]).replace("<", "&lt;")
        parts[index] = re.sub(r"(?<![\w-])--[a-z][a-z-]*", r"`\g<0>`", prose)
    return "`".join(parts)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table of cells that are Markdown already."""
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def commands() -> str:
    """Return a list of the commands, and then a section for each."""
    summaries = []
    sections = []
    for name, command in command_group.commands.items():
        summaries.append([f"[`{name}`](#{name})", escaped(command.get_short_help_str(limit=200))])
        sections.append(command_section(name, command))
    return "\n\n".join([table(["Command", "What it does"], summaries), *sections])


def command_section(name: str, command: click.Command) -> str:
    """Return a command's heading, usage, description and table of options."""
    context = click.Context(command, info_name=name)
    usage = " ".join(["manyheads", name, *command.collect_usage_pieces(context)])
    paragraphs = inspect.cleandoc(command.help or "").split("\n\n")
    parts = [f"## {name}", f"```text\n{usage}\n```", *map(escaped, paragraphs)]
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    rows = [option_row(option, context) for option in options if not option.hidden]
    if rows:
        parts.append(table(["Option", "Takes", "Default", "Meaning"], rows))
    return "\n\n".join(parts)


def option_row(option: click.Option, context: click.Context) -> list[str]:
    """Return an option's names, the value that it takes, its default and its meaning."""
    meaning = option.help or ""
    default = "required" if option.required else option.get_help_extra(context).get("default", "")
    # A default that is no fixed value, such as the model's own, is written at the end of the help.
    stated = re.search(r"\s*\[default: (.*)\]$", meaning)
    if stated:
        meaning = meaning[: stated.start()]
        default = stated[1]
    names = code_list([*option.opts, *option.secondary_opts])
    return [names, option_value(option, context), escaped(default), escaped(meaning)]


def option_value(option: click.Option, context: click.Context) -> str:
    """Return what follows an option on the command line: its choices, or a placeholder with any range."""
    if option.is_flag:
        return ""
    if isinstance(option.type, click.Choice):
        return code_list(option.type.choices)
    placeholders = option.make_metavar(context).removesuffix(" RANGE").split("|")
    value = " or ".join(f"`{placeholder}`" for placeholder in placeholders)
    bounds = option.get_help_extra(context).get("range")
    return f"{value}, `{bounds}`" if bounds else value


def code_list(names: Iterable[object]) -> str:
    """Return the names as code, with commas between them."""
    return ", ".join(f"`{name}`" for name in names)


def config_keys(section: str | None = None) -> str:
    """Return the table of one section's keys, or with no section that of the keys at the top of a config."""
    if section:
        field = Config.model_fields[section]
        rows = list(nested_key_rows(f"{section}.", field, policy_of(field)))
    else:
        rows = [top_key_row(name, field) for name, field in Config.model_fields.items()]
    return table(["Key", "Default", "On resume", "Meaning"], rows)


def top_key_row(name: str, field: FieldInfo) -> list[str]:
    """Return the row of a key at the top. A section's row is a link, so the build fails if the page lacks its table."""
    if nested_fields(field):
        return [f"[`{name}`](#{name})", "", "", escaped(field.description or "")]
    return key_row(name, field, policy_of(field))


def nested_key_rows(prefix: str, parent: FieldInfo, parent_policy: Policy) -> Iterator[list[str]]:
    """Yield a row for each key within `parent`, each followed by the rows of the keys within it."""
    for name, field in nested_fields(parent).items():
        policy = policy_of(field).within(parent_policy)
        yield key_row(prefix + name, field, policy)
        yield from nested_key_rows(f"{prefix}{name}.", field, policy)


def nested_fields(field: FieldInfo) -> dict[str, FieldInfo]:
    """Return the keys within a key, if its value has one shape whose keys are all described.

    A corpus has several shapes, and a class's settings depend on the class, so their own pages describe them.
    """
    shapes = {each for each in types_in(field.annotation) if isinstance(each, type) and issubclass(each, BaseModel)}
    if len(shapes) != 1:
        return {}
    fields = shapes.pop().model_fields
    return fields if all(each.description for each in fields.values()) else {}


def key_row(key: str, field: FieldInfo, policy: Policy) -> list[str]:
    """Return a key's name, its default, whether it may change on resume, and its meaning."""
    # At the top, loading fills in the one required key, `run_dir`.
    default = "required" if field.is_required() and "." in key else default_of(field)
    return [f"`{key}`", default, policy.on_resume, escaped(field.description or "")]


def default_of(field: FieldInfo) -> str:
    """Return a key's default as a config would write it, or nothing if it is unset or its own keys have the rows."""
    if field.is_required() or nested_fields(field):
        return ""
    value = to_jsonable_python(field.get_default(call_default_factory=True))
    if value in (None, [], {}):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


GENERATORS: dict[str, Callable[..., str]] = {
    "combinations": combinations.as_markdown,
    "commands": commands,
    "config-keys": config_keys,
}


def regenerated(markdown: str) -> str:
    """Return a page with each of its generated parts written anew."""

    def generate(part: re.Match[str]) -> str:
        opening, call, closing = part.groups()
        name, *arguments = call.split()
        return "\n\n".join([opening, GENERATORS[name](*arguments).strip(), closing])

    return GENERATED_PART.sub(generate, markdown)


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Give MkDocs the page as the code now has it, and warn if the committed page differs."""
    current = regenerated(markdown)
    if current != markdown:
        log.warning("docs/%s is out of date: run `python docs/hooks/reference.py`", page.file.src_uri)
    return current


def update_pages() -> None:
    """Rewrite each page that is out of date, and print its path."""
    for path in sorted(DOCS.rglob("*.md")):
        markdown = path.read_text(encoding="utf-8")
        current = regenerated(markdown)
        if current != markdown:
            path.write_text(current, encoding="utf-8")
            print(f"Updated {path}")


if __name__ == "__main__":
    update_pages()
