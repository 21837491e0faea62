"""Starting the server, and stopping it once its requests are answered."""

import logging
import signal
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import uvicorn

from manyheads.config.decode import SAMPLING_KEYS
from manyheads.data.corpora.identification import identifier
from manyheads.documents.glossary_files import glossary_of
from manyheads.errors import UserError
from manyheads.inference.exported import stored_model
from manyheads.inference.serving.api import Api
from manyheads.inference.serving.directions import Directions
from manyheads.inference.serving.requests import Gate
from manyheads.inference.translator import Translator
from manyheads.ranks.machine import reuse_freed_memory

log = logging.getLogger(__name__)


def serve(
    models: Sequence[Path],
    address: tuple[str, int],
    gate: Gate,
    precision: str,
    glossary: tuple[Path | None, Sequence[str] | None],
    settings: dict[str, Any],
) -> None:
    """Answer requests until the process gets TERM or INT. `glossary` is a file and its columns."""
    settings = dict.fromkeys(SAMPLING_KEYS) | settings  # a sample would depend on its place in a batch
    stored = stored_model(models[0])
    request = stored.decoding(settings)
    if stored.card.task.cls.command != "translate":
        raise UserError(f"{models[0]} is a model for {stored.card.task}, and only one for `translate` can be served")
    terms = glossary_of(glossary[0], request.languages_of_text, glossary[1])
    with _listening(*address) as listener:
        reuse_freed_memory()
        translator = Translator(models, None, precision, **settings)
        translator.translate([], glossary=terms)  # it refuses a glossary that the model cannot take
        identifier()  # so that no request waits while it loads
        api = Api(translator, Directions(stored, request), terms, gate)
        # There is no log of requests, since a query may hold the key or a user's text.
        server = uvicorn.Server(
            uvicorn.Config(api.application(), log_level="warning", access_log=False, lifespan="off")
        )
        for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn sets no handlers off the main thread
            signal.signal(number, server.handle_exit)
        host, port, *_ = listener.getsockname()
        log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        logging.getLogger("manyheads").setLevel(logging.ERROR)  # a model's warnings quote the text
        # The model stays on the thread that loaded it. Another would get a second pool of OpenMP threads, and with
        # more threads than cores OpenMP sleeps between operations.
        with ThreadPoolExecutor(1, "http") as thread:
            answering = thread.submit(server.run, [listener])
            answering.add_done_callback(lambda _: api.batcher.close())
            api.batcher.work()
            answering.result()


def _listening(host: str, port: int) -> socket.socket:
    """Return a socket that listens at this address. It is opened first, so that a port in use is named at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms behind its headers
    return listener
