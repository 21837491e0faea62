"""The `manyheads serve` command."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from manyheads.cli.imports import importing_quickly
from manyheads.cli.options import (
    COUNT,
    PATH,
    beam_option,
    direction_options,
    glossary_options,
    import_option,
    options,
    precision_option,
)
from manyheads.errors import UserError

_KEY_VARIABLE = "MANYHEADS_API_KEY"  # and no option, which any user of the machine could read


@click.command()
@click.argument("models", nargs=-1, required=True, type=PATH, metavar="MODEL...")
@click.option(
    "--host", default="127.0.0.1", help="Listen at this address.  [default: 127.0.0.1, for this machine alone]"
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=5000,
    help="Listen at this port; 0 takes a free one.  [default: 5000]",
)
@click.option(
    "--char-limit",
    type=COUNT,
    default=20_000,
    metavar="N",
    help="Refuse a request of more than N characters.  [default: 20000]",
)
@options(glossary_options, beam_option, direction_options, precision_option, import_option)
def serve(models: tuple[Path, ...], host: str, port: int, char_limit: int, precision: str, **flags: Any) -> None:
    """Serve a model, or an export to CTranslate2, with LibreTranslate's API. Set MANYHEADS_API_KEY to require a key."""
    if not all(map(find_spec, ("starlette", "uvicorn", "python_multipart"))):
        raise UserError("serve needs an extra: in manyheads' folder, run pip install '.[serve]'")
    key = os.environ.get(_KEY_VARIABLE)
    if key is not None and not key.strip():
        raise UserError(f"{_KEY_VARIABLE} is empty: give it a key, or unset it to serve without one")
    with importing_quickly():
        from manyheads.inference.serving import server
        from manyheads.inference.serving.requests import Gate

    glossary = (flags.pop("glossary"), flags.pop("glossary_columns"))
    settings = {name: value for name, value in flags.items() if value is not None}
    server.serve(models, (host, port), Gate(char_limit, key), precision, glossary, settings)
