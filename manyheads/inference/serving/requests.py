"""Reading a request's fields, from JSON, a form or the query, within the server's limits."""

import asyncio
import json
import secrets
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

MOST_TEXTS = 256  # in one request
_BYTES_A_CHARACTER = 12  # at most: four bytes in a form's escapes, or two of JSON's
_OTHER_BYTES = 1 << 14
_SECONDS_TO_SEND = 30


@dataclass(frozen=True)
class Gate:
    """What a request must satisfy before any work is done for it."""

    most_characters: int
    key: str | None

    async def fields(self, request: Request) -> dict[str, Any]:
        """Return a request's fields. Refuse one that is too large, malformed, or without the key."""
        body = await self._body(request)
        fields: dict[str, Any] = dict(request.query_params)
        kind = "" if body.lstrip().startswith(b"{") else request.headers.get("content-type", "").lower()
        if kind.startswith("application/x-www-form-urlencoded"):
            fields |= _form(body)
        elif kind.startswith("multipart/form-data"):

            async def receive() -> Message:
                return {"type": "http.request", "body": body}

            fields |= await Request(request.scope, receive).form(max_files=1, max_fields=32, max_part_size=len(body))
        elif body:
            fields |= _json_object(body)
        given = str(fields.get("api_key") or "").encode(errors="replace")
        if self.key and not secrets.compare_digest(given, self.key.encode()):
            raise HTTPException(403, "Invalid API key")
        return fields

    async def _body(self, request: Request) -> bytes:
        """Return a request's body. One that says that it is too large is refused unread."""
        most = self.most_characters * _BYTES_A_CHARACTER + _OTHER_BYTES
        too_large = HTTPException(413, self._over_the_limit, {"Connection": "close"})
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(_SECONDS_TO_SEND):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > most:
                        raise too_large
        except TimeoutError:
            raise HTTPException(408, f"The request did not arrive within {_SECONDS_TO_SEND} s") from None
        return bytes(body)

    def texts(self, given: Any) -> list[str]:
        """Return the texts of the field `q`, which is one text or a list of them."""
        texts = given if isinstance(given, list) else [given]
        if given is None or not all(isinstance(text, str) for text in texts):
            raise HTTPException(400, "Invalid request: q must be a text or a list of texts")
        if len(texts) > MOST_TEXTS:
            raise HTTPException(400, f"Invalid request: it is over the limit of {MOST_TEXTS} texts")
        if sum(map(len, texts)) > self.most_characters:
            raise HTTPException(400, self._over_the_limit)
        try:
            "".join(texts).encode()
        except UnicodeError:  # JSON can spell half of a surrogate pair
            raise HTTPException(400, "Invalid request: q is not valid Unicode") from None
        return texts

    @property
    def _over_the_limit(self) -> str:
        return f"Invalid request: it is over the limit of {self.most_characters:,} characters"


def _form(body: bytes) -> dict[str, str]:
    """Return the fields of a form. Starlette would read what `curl -d` leaves unescaped as Latin-1."""
    try:
        return dict(parse_qsl(body.decode(), keep_blank_values=True, errors="strict"))
    except UnicodeError:
        raise HTTPException(400, "Invalid request: the form is not UTF-8") from None


def _json_object(body: bytes) -> dict[str, Any]:
    """Return the fields of a body of JSON."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise HTTPException(400, "Invalid request: the body is neither a JSON object nor a form")
    return fields


def required(fields: dict[str, Any], name: str) -> str:
    """Return a field that must be a text."""
    value = fields.get(name)
    if not (value and isinstance(value, str) and value.isprintable()):
        raise HTTPException(400, f"Invalid request: missing {name} parameter")
    return value
