"""A MkDocs hook that lets a page link to a file of `examples/`, which lies outside the manual's folder.

A page links to the file by its relative path in the repository, which works on a git host. The built site gets a copy
of each example, and the links are pointed at the copies, so MkDocs checks them as it does any other link.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

EXAMPLES = Path(__file__).parents[2] / "examples"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add each example to the site, under `examples/`."""
    for path in sorted(EXAMPLES.glob("*.*")):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Point the links to examples at their copies, which are one folder nearer."""
    return re.sub(r"\]\(\.\./((?:\.\./)*examples/)", r"](\1", markdown)
