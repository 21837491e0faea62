"""A list of messages as one cell of a row: its JSON, behind a character that no text has."""

import json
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
