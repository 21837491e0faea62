"""A data folder's copy on object storage, through fsspec. Every request is retried."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from manyheads.config.section import with_ending
from manyheads.errors import Failure, UserError

Result = TypeVar("Result")

TRIES, LONGEST_PAUSE = 11, 30  # the pauses double from 0.06 s, and come to a minute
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
            return fsspec.url_to_fs(self.address, **options)[0]  # unlike `filesystem`, it reads options in the address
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
        def may_pass(error: BaseException) -> bool:
            return not (isinstance(error, Failure | KeyboardInterrupt) or _is_refusal(error) or is_absent(error))

        def is_absent(error: BaseException) -> bool:
            return isinstance(error, FileNotFoundError) and verb == "read"

        address, pauses = with_ending(self.address, f"/{name}"), wait_exponential(0.06, LONGEST_PAUSE)
        try:
            return Retrying(
                retry=retry_if_exception(may_pass), stop=stop_after_attempt(TRIES), wait=pauses, reraise=True
            )(attempt, address)
        except Exception as error:  # each kind of storage has its own
            if isinstance(error, Failure) or is_absent(error):
                raise
            reason = f"cannot {verb} {address} ({type(error).__name__}: {error})"
            raise (UserError(reason) if _is_refusal(error) else Failure(f"{reason}, after {TRIES} tries")) from None


def _is_refusal(error: BaseException) -> bool:
    if isinstance(error, PermissionError) or getattr(error, "status", 0) in (401, 403, 405):
        return True
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs has no more to say of a 403
        return True
    return getattr(error, "code", 0) == 401  # and this of a 401
