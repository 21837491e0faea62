"""Files named by address and checksum, kept in a cache folder that can also be filled by hand."""

import logging
from http import HTTPStatus
from pathlib import Path

import requests
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_incrementing
from tqdm import tqdm

from manyheads.config.corpora import Download
from manyheads.errors import UserError
from manyheads.files import cache_folder, digest_of_file, naming, remembered_digest
from manyheads.lease import Lease

log = logging.getLogger(__name__)

_retrying = Retrying(
    retry=retry_if_exception_type(requests.RequestException),
    stop=stop_after_attempt(3),
    wait=wait_incrementing(0.5, 0.5),
    reraise=True,
)


def fetch(file: Download) -> Path:
    """Return the path of the file's verified copy in the cache, downloading it if it is not there."""
    path = cache_folder() / file.name
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot write to the cache {path.parent}: {error.strerror}. Set MANYHEADS_CACHE") from None
        with Lease(path.with_name(f".{path.name}.lease"), wait=True):
            if not path.exists():
                _download(file, path)
                return path
    if remembered_digest(path, file.checksum[0]) != file.checksum[1]:
        raise UserError(f"{path} does not have the {_checksum(file)}. Remove it, or replace it with {file.url}")
    return path


def _checksum(file: Download) -> str:
    """Return the file's expected checksum and its kind, for a message."""
    return f"SHA-256 {file.sha256}" if file.sha256 else f"MD5 {file.md5}"


def _download(file: Download, path: Path) -> None:
    """Download a file to `path`, resuming any earlier attempt. It gets that name only if its checksum is right."""
    log.info("Downloading %s", file.url)
    partial = path.with_name(path.name + ".partial")
    partial.touch()
    try:
        while not _retrying(_gets_further, file.url, partial):
            log.debug("Resuming %s", file.url)
    except requests.RequestException as error:
        reason = error if isinstance(error, requests.HTTPError) else type(error).__name__
        raise UserError(
            f"cannot download {file.url} ({reason}). Run again to resume, or copy the file to {path} by hand"
        ) from None
    if digest_of_file(partial, file.checksum[0]) != file.checksum[1]:
        partial.unlink()
        raise UserError(f"{file.url} does not have the {_checksum(file)}, so the download was discarded")
    partial.rename(path)


def _gets_further(url: str, partial: Path) -> bool:
    """Download more of a file into `partial`, and return whether it is whole now.

    A connection that breaks counts as a failure only if it brought nothing new.
    """
    before = partial.stat().st_size
    try:
        _append_the_rest(url, partial)
    except requests.RequestException:
        if partial.stat().st_size <= before:
            raise
        return False
    return True


def _append_the_rest(url: str, partial: Path) -> None:
    """Append the bytes that `partial` lacks, or write it anew if the server does not send ranges."""
    have = partial.stat().st_size
    headers = {"Accept-Encoding": "identity", "Range": f"bytes={have}-"}
    with requests.get(url, headers=headers, stream=True, timeout=30) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            have = 0
        total = have + int(response.headers.get("Content-Length", 0))
        bar = tqdm(initial=have, total=total, unit="B", unit_scale=True, leave=False, disable=None)
        with bar, naming(partial), partial.open("ab" if have else "wb") as output:
            for chunk in response.iter_content(1 << 16):
                bar.update(output.write(chunk))
