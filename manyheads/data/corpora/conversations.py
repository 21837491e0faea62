"""A list of messages as one cell of a row: its JSON, behind a character that no text has."""

import ast
import json
import re
from typing import Any

from manyheads.errors import UserError

Message = dict[str, str]  # its `role` and its `content`
_MARK = "\ufdd1"


def as_cell(messages: list[Message]) -> str:
    """Return the cell that holds these messages."""
    return _MARK + json.dumps(messages, ensure_ascii=False)


def messages_in(cell: str) -> list[Message] | None:
    """Return the messages that a cell holds, or None if it is plain text."""
    return json.loads(cell.removeprefix(_MARK)) if cell.startswith(f'{_MARK}[{{"role": ') else None


def of_table_cell(cell: str, where: str) -> str:
    """Return a table's cell, as a conversation if it has a list of messages as JSON or Python writes one."""
    if not re.match(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", cell):
        return cell
    try:
        items = json.loads(cell) if re.match(r'[\s[{]*"', cell) else ast.literal_eval(cell.strip())
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        raise UserError(f"{where}: a cell begins as a list of messages, and is not one. Save it as JSON") from None
    return as_cell(checked_messages(items, where))


def checked_messages(items: list[Any], where: str) -> list[Message]:
    """Return a file's list of messages, each with a role and a text. Refuse any other list."""
    messages = []
    for number, item in enumerate(items, 1):
        fields = item if isinstance(item, dict) else {}
        role = fields.get("role")
        content = fields.get("content")
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            content = "".join(str(part.get("text") or "") for part in content)
        if not (isinstance(role, str) and isinstance(content, str)) or fields.get("tool_calls"):
            raise UserError(f"{where}: message {number} must have a `role` and a `content` of text, and call no tool")
        messages.append({"role": role.strip().lower(), "content": content})
    return messages
