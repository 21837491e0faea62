"""A data folder's copy on object storage, through fsspec. Every request is retried."""

import logging
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from manyheads.errors import Failure, UserError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

RETRY_PAUSES = (0, 0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30)  # seconds
_HTTP_SILENCE_SECONDS = 60


class Store:
    def __init__(self, address: str) -> None:
        self.address = address
        self._is_http = address.startswith("http")

    @cached_property
    def _files(self) -> Any:
        import fsspec

        options: dict[str, Any] = {"auto_mkdir": True} if self.address.startswith("file") else {}
        if self._is_http:
            from aiohttp import ClientTimeout

            silence = ClientTimeout(sock_connect=_HTTP_SILENCE_SECONDS, sock_read=_HTTP_SILENCE_SECONDS)
            options = {"client_kwargs": {"timeout": silence}}
        try:
            return fsspec.filesystem(self.address.partition("://")[0], **options)
        except ImportError as error:
            raise UserError(f"data.store={self.address} needs another package. {error}") from None

    def read(
        self, name: str, start: int | None = None, end: int | None = None, is_whole: Callable[[bytes], bool] = bool
    ) -> bytes:
        """Raises FileNotFoundError if the store says that there is no such file."""

        def attempt(address: str) -> bytes:
            if not is_whole(content := self._files.cat_file(address, start=start, end=end)):
                raise OSError("what came is not what was stored")
            return content

        return self._retrying("read", name, attempt)

    def upload(self, path: Path) -> None:
        options = {"method": "put"} if self._is_http else {}
        self._retrying("write", path.name, lambda address: self._files.put_file(str(path), address, **options))

    def _retrying(self, verb: str, name: str, attempt: Callable[[str], Result]) -> Result:
        address, pauses = f"{self.address}/{name}", iter(RETRY_PAUSES)
        while True:
            try:
                return attempt(address)
            except Failure:
                raise
            except Exception as error:  # each kind of storage has its own
                if isinstance(error, FileNotFoundError) and verb == "read":
                    raise
                reason = f"cannot {verb} {address} ({type(error).__name__}: {error})"
                if isinstance(error, PermissionError) or getattr(error, "status", 0) in (401, 403, 405):
                    raise UserError(reason) from None
                if (pause := next(pauses, None)) is None:
                    raise Failure(f"{reason}, after {len(RETRY_PAUSES) + 1} tries") from None
                log.debug("Trying again: %s", reason)
                time.sleep(pause)
