"""The routes of LibreTranslate's API."""

import asyncio
import secrets
from collections import OrderedDict
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from manyheads.data.corpora.inputs import Input
from manyheads.documents.formats.choice import format_by_suffix, format_named
from manyheads.documents.glossary import Glossary
from manyheads.errors import UserError
from manyheads.inference.serving.batcher import MOST_WAITING, Batcher, Overloaded
from manyheads.inference.serving.directions import Directions, detected
from manyheads.inference.serving.requests import Gate, required
from manyheads.inference.translator import Translator

_FILE_FORMATS = ("markdown", "html", "xliff", "po", "json", "srt", "vtt")
_KEPT_FILES = 256  # the newest translated files can be downloaded


class _Kind(NamedTuple):
    """What requests must have in common to share a batch."""

    format: str | None  # or else they are lines
    settings: tuple[tuple[str, str], ...]


class Api:
    """A model behind LibreTranslate's routes. The glossary is for the model's own pair of languages."""

    def __init__(self, translator: Translator, directions: Directions, glossary: Glossary, gate: Gate) -> None:
        self._translator = translator
        self._directions = directions
        self._glossary = glossary
        self._gate = gate
        self.batcher = Batcher(self._translate_batch)
        self._files: OrderedDict[str, str] = OrderedDict()

    def application(self) -> Starlette:
        """Return the web application."""
        routes = [
            Route("/translate", self.translate, methods=["POST"]),
            Route("/translate_file", self.translate_file, methods=["POST"]),
            Route("/download_file/{name}", self.download_file),
            Route("/detect", self.detect, methods=["POST"]),
            Route("/languages", self.languages, methods=["GET", "POST"]),
            Route("/frontend/settings", self.frontend_settings),
            Route("/health", self.health),
        ]
        errors: dict[Any, Any] = dict.fromkeys((HTTPException, UserError, ClientDisconnect, Exception), _as_response)
        return Starlette(routes=routes, exception_handlers=errors)

    async def translate(self, request: Request) -> Response:
        """Translate the text or the list of texts `q`, as `text` or as `html`."""
        fields = await self._gate.fields(request)
        texts = self._gate.texts(fields.get("q"))
        format = fields.get("format") or "text"
        if format not in ("text", "html"):
            raise HTTPException(400, "Invalid request: format must be text or html")
        answers: dict[str, list] = {
            "translatedText": await self._translated(texts, None if format == "text" else format, fields)
        }
        if fields["source"] == "auto":
            answers["detectedLanguage"] = [detected(" ".join(texts), self._directions.sources)._asdict()] * len(texts)
        if str(fields.get("alternatives") or 0) != "0":
            answers["alternatives"] = [[] for _ in texts]
        is_list = isinstance(fields["q"], list)
        return JSONResponse(answers if is_list else {name: values[0] for name, values in answers.items()})

    async def translate_file(self, request: Request) -> Response:
        """Translate the uploaded `file`, and say where it can be downloaded."""
        fields = await self._gate.fields(request)
        file = fields.get("file")
        if not isinstance(file, UploadFile):
            raise HTTPException(400, "Invalid request: missing file parameter")
        upload = Input(Path(file.filename or ""))
        format = format_by_suffix(upload)
        if upload.name.suffix not in _file_suffixes():
            raise HTTPException(400, f"Invalid request: the file must end in one of {', '.join(_file_suffixes())}")
        try:
            text = (await file.read()).decode("utf-8-sig")
        except UnicodeError:
            raise HTTPException(400, "Invalid request: the file is not UTF-8") from None
        name = f"{secrets.token_urlsafe()}{upload.name.suffix}"
        (self._files[name],) = await self._translated(self._gate.texts(text), format, fields)
        if len(self._files) > _KEPT_FILES:
            self._files.popitem(last=False)
        return JSONResponse({"translatedFileUrl": str(request.url_for("download_file", name=name))})

    async def download_file(self, request: Request) -> Response:
        """Send a translated file. It is never shown as a page, since it holds whatever a client has uploaded."""
        name = request.path_params["name"]
        if name not in self._files:
            raise HTTPException(404, "There is no such file any more")
        headers = {"Content-Disposition": f'attachment; filename="{name}"'}
        return Response(self._files[name], headers=headers, media_type="application/octet-stream")

    async def detect(self, request: Request) -> Response:
        """Say which language the text `q` is in."""
        fields = await self._gate.fields(request)
        return JSONResponse([detected(" ".join(self._gate.texts(fields.get("q"))))._asdict()])

    async def languages(self, _request: Request) -> Response:
        """List the model's languages."""
        return JSONResponse(self._directions.listing())

    async def frontend_settings(self, _request: Request) -> Response:
        """Tell a client the limit, the first pair of languages, and whether it needs a key."""
        names = {entry["code"]: entry["name"] for entry in self._directions.listing()}
        sides = {"source": self._directions.sources, "target": self._directions.targets}
        settings = {
            "charLimit": self._gate.most_characters,
            "frontendTimeout": 500,
            "apiKeys": bool(self._gate.key),
            "keyRequired": bool(self._gate.key),
            "suggestions": False,
            "filesTranslation": True,
            "supportedFilesFormat": _file_suffixes(),
            "language": {side: {"code": codes[0], "name": names[codes[0]]} for side, codes in sides.items() if codes},
        }
        return JSONResponse(settings)

    async def health(self, _request: Request) -> Response:
        """Say that the server is up."""
        return JSONResponse({"status": "ok"})

    async def _translated(self, texts: list[str], format: str | None, fields: dict[str, Any]) -> list[str]:
        """Wait for the translations of some texts, between the languages that the request names."""
        source = required(fields, "source")
        if source == "auto":
            source = detected(" ".join(texts), self._directions.sources).language
        kind = _Kind(format, self._directions.settings(source, required(fields, "target")))
        try:
            return await asyncio.wrap_future(self.batcher.submit(kind, texts))
        except Overloaded:
            raise HTTPException(429, f"Too many requests: {MOST_WAITING} are waiting", {"Retry-After": "1"}) from None

    def _translate_batch(self, kind: _Kind, texts: list[str]) -> list[str]:
        """Translate documents, or texts a line at a time, as the command `translate` does."""
        settings: dict[str, Any] = dict(kind.settings)
        glossary = self._glossary if self._directions.is_own(settings) else None
        if kind.format:
            return self._translator.translate(texts, glossary=glossary, format=kind.format, **settings)
        by_text = [text.split("\n") for text in texts]
        lines = iter(
            self._translator.translate([line for some in by_text for line in some], glossary=glossary, **settings)
        )
        return ["\n".join(islice(lines, len(some))) for some in by_text]


def _file_suffixes() -> list[str]:
    return [".txt", *(suffix for name in _FILE_FORMATS for suffix in format_named(name).suffixes)]


def _as_response(_request: Request, error: Exception) -> Response:
    """Return an error as LibreTranslate does. An unforeseen one goes to the log, and not to the client."""
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, UserError | ClientDisconnect):
        return JSONResponse({"error": str(error)}, 400)
    return JSONResponse({"error": "Cannot translate text"}, 500)
