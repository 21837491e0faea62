"""A data folder's copy on object storage, through fsspec. Every request is retried."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from manyheads.config.section import with_ending
from manyheads.errors import Failure, UserError

Result = TypeVar("Result")

TRIES = 11  # the pauses between them double from 0.06 s, and come to a minute
LONGEST_PAUSE = 30
_HTTP_SILENCE_SECONDS = 60


class Store:
    """The folder at the address `data.store`, whose files can be read and uploaded."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._is_http = address.startswith("http")

    @cached_property
    def _files(self) -> Any:
        """The fsspec file system that serves the address."""
        import fsspec

        options: dict[str, Any] = {"auto_mkdir": True} if self.address.startswith("file") else {}
        if self._is_http:
            from aiohttp import ClientTimeout

            silence = ClientTimeout(sock_connect=_HTTP_SILENCE_SECONDS, sock_read=_HTTP_SILENCE_SECONDS)
            options = {"client_kwargs": {"timeout": silence}}
        try:
            return fsspec.url_to_fs(self.address, **options)[0]  # unlike `filesystem`, it reads options in the address
        except ImportError as error:
            raise UserError(f"data.store={self.address} needs another package. {error}") from None

    def read(
        self, name: str, start: int | None = None, end: int | None = None, is_whole: Callable[[bytes], bool] = bool
    ) -> bytes:
        """Return a file's bytes, or those from `start` to `end`. The request is repeated until `is_whole` accepts them.

        Raise FileNotFoundError if the store says that there is no such file.
        """

        def attempt(address: str) -> bytes:
            content = self._files.cat_file(address, start=start, end=end)
            if not is_whole(content):
                raise OSError("what came is not what was stored")
            return content

        return self._retrying("read", name, attempt)

    def upload(self, path: Path) -> None:
        """Copy a local file to the store, under the same name."""
        options = {"method": "put"} if self._is_http else {}
        self._retrying("write", path.name, lambda address: self._files.put_file(str(path), address, **options))

    def _retrying(self, verb: str, name: str, attempt: Callable[[str], Result]) -> Result:
        """Call `attempt` with the named file's address, and again after each error that may pass.

        A refusal becomes a `UserError`, and the last try's error a `Failure`. Reading a missing file is not retried.
        """

        def may_pass(error: BaseException) -> bool:
            return not (isinstance(error, Failure | KeyboardInterrupt) or _is_refusal(error) or is_absent(error))

        def is_absent(error: BaseException) -> bool:
            return isinstance(error, FileNotFoundError) and verb == "read"

        address = with_ending(self.address, f"/{name}")
        pauses = wait_exponential(0.06, LONGEST_PAUSE)
        try:
            retrying = Retrying(
                retry=retry_if_exception(may_pass), stop=stop_after_attempt(TRIES), wait=pauses, reraise=True
            )
            return retrying(attempt, address)
        except Exception as error:  # each kind of storage has its own
            if isinstance(error, Failure) or is_absent(error):
                raise
            reason = f"cannot {verb} {address} ({type(error).__name__}: {error})"
            if _is_refusal(error):
                raise UserError(reason) from None
            raise Failure(f"{reason}, after {TRIES} tries") from None


def _is_refusal(error: BaseException) -> bool:
    """Return whether an error means that the store denies access, so that trying again is of no use."""
    if isinstance(error, PermissionError) or getattr(error, "status", 0) in (401, 403, 405):
        return True
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs has no more to say of a 403
        return True
    return getattr(error, "code", 0) == 401  # and this of a 401
