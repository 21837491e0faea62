"""Downloads from a real HTTP server that misbehaves."""

import hashlib
import random
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from support.harness import serving

from manyheads.config.corpora import Download
from manyheads.data.corpora.download import fetch
from manyheads.errors import UserError

pytestmark = pytest.mark.quick


CONTENT = random.Random(0).randbytes(500_000)
CACHED = Path("cache/set/file.bin")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers["Range"][6:-1]) if server.ranges else 0
        server.starts.append(start)
        self.send_response(404 if self.path != "/file" else 206 if server.ranges else 200)
        self.send_header("Content-Length", str(len(CONTENT) - start))
        self.end_headers()
        if self.path == "/file":
            self.wfile.write(CONTENT[start:][: server.hang_up_after])


@pytest.fixture
def server():
    with serving(Handler) as server:
        server.ranges = True
        server.hang_up_after = None
        server.starts = []
        yield server


def download(server, path="/file", content=CONTENT):
    url = server.address + path
    return Download(url=url, sha256=hashlib.sha256(content).hexdigest(), name="set/file.bin")


def test_a_download_resumes_after_each_dropped_connection_and_is_then_cached(server):
    server.hang_up_after = 1 << 17
    assert fetch(download(server)).read_bytes() == CONTENT
    assert fetch(download(server)) == CACHED.absolute()
    assert server.starts == [0, 1 << 17, 2 << 17, 3 << 17]


@pytest.mark.parametrize("ranges", [True, False])
def test_an_earlier_commands_partial_file_is_continued_or_replaced(server, ranges):
    server.ranges = ranges
    CACHED.parent.mkdir(parents=True)
    Path(f"{CACHED}.partial").write_bytes(CONTENT[:1000])
    assert fetch(download(server)).read_bytes() == CONTENT
    assert server.starts == [1000 * ranges]


def test_a_download_with_the_wrong_checksum_is_discarded(server):
    with pytest.raises(UserError, match="discarded"):
        fetch(download(server, content=b"other"))
    assert not list(CACHED.parent.iterdir())


def test_a_wrong_file_in_the_cache_is_named_and_kept(server):
    CACHED.parent.mkdir(parents=True)
    CACHED.write_bytes(b"mine")
    with pytest.raises(UserError, match=r"file\.bin does not have the SHA-256"):
        fetch(download(server))
    assert CACHED.read_bytes() == b"mine"


def test_a_failed_download_says_where_to_put_the_file(server):
    with pytest.raises(UserError, match=r"404.*copy the file to .*cache/set/file\.bin by hand"):
        fetch(download(server, "/absent"))
