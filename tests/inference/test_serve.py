"""`serve`, as a real process, through LibreTranslate's own client and through plain HTTP."""

import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError

import psutil
import pytest
import requests
from libretranslatepy import LibreTranslateAPI
from support.harness import Command, manyheads, pairs_in, refused, wait_until

from manyheads import Translator, load


def address_of(command):
    assert command.is_running, command.finish().err
    sockets = psutil.Process(command.pid).net_connections()
    return next((each.laddr for each in sockets if each.status == psutil.CONN_LISTEN), None)


@contextmanager
def serving(*arguments, before=None):
    command = Command("serve", *arguments, "--port=0", before=before)
    try:
        host, port = wait_until(lambda: address_of(command))
        assert host == "127.0.0.1"
        url = f"http://{host}:{port}"
        assert requests.get(f"{url}/health", timeout=60).ok
        yield url, command
    finally:
        command.signal_all(signal.SIGKILL)


def post(url, route="translate", **fields):
    return requests.post(f"{url}/{route}", json={"source": "en", "target": "de"} | fields, timeout=60)


@pytest.fixture(scope="module")
def sources(small):
    return [source for source, _ in pairs_in(small.parent / "test")]


@pytest.fixture(scope="module")
def url(trained):
    with serving(trained, "--char-limit=300") as (url, _):
        yield url


def gated(log):
    """Have the server note each batch in a file, and hold it back for as long as the file `hold` exists."""

    def patch():
        translate = Translator.translate

        def held(self, texts, *settings, **named):
            if texts:
                with log.open("a") as file:
                    print(len(texts), file=file)
                wait_until(lambda: not log.with_name("hold").exists())
            return translate(self, texts, *settings, **named)

        Translator.translate = held

    return patch


def test_libretranslates_own_client_works(trained, url, sources):
    client = LibreTranslateAPI(url)
    assert client.translate(sources[0], "en", "de") == load(trained).translate(sources[:1])[0]
    assert client.languages() == [
        {"code": "de", "name": "German", "targets": []},
        {"code": "en", "name": "English", "targets": ["de"]},
    ]
    assert client.detect("Das ist ein ganz gewöhnlicher deutscher Satz.")[0]["language"] == "de"
    with pytest.raises(HTTPError, match="400"):
        client.translate("The dog.", "en", "fr")


def test_sixteen_clients_get_what_translate_gives(trained, url, sources):
    texts = [*sources, f"{sources[0]} <b>{sources[1]}</b>", " ", f"%s {sources[2]}"]
    expected = manyheads("translate", trained, stdin="\n".join(texts)).out.splitlines()
    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(lambda text: post(url, q=text).json()["translatedText"], texts)) == expected


def test_lists_lines_pages_and_files_come_back_in_their_shape(trained, url, sources):
    one, two = load(trained).translate(sources[:2])
    assert post(url, q=sources[:2], source="auto").json()["translatedText"] == [one, two]
    assert post(url, q=f"{sources[0]}\n\n{sources[1]}").json() == {"translatedText": f"{one}\n\n{two}"}
    page = post(url, q=f"<p>{sources[0]}</p><script>dog</script>", format="html").json()["translatedText"]
    assert page == f"<p>{one}</p><script>dog</script>"
    languages = {"source": "en", "target": "de"}
    answer = requests.post(
        f"{url}/translate_file", languages, files={"file": ("a.md", f"# {sources[0]}\n")}, timeout=60
    )
    assert requests.get(answer.json()["translatedFileUrl"], timeout=60).content.decode() == f"# {one}\n"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"q": "a" * 301}, "limit of 300 characters"),
        ({"q": ["a"] * 257}, "limit of 256 texts"),
        ({"q": 5}, "must be a text"),
        ({"q": "\ud800"}, "not valid Unicode"),
        ({"q": "a", "format": "pdf"}, "text or html"),
        ({"q": "a", "source": "\ud800"}, "missing source"),
        ({"q": "a", "target": None}, "missing target"),
        ({"q": "a", "source": "ja"}, "ja is not supported"),
    ],
)
def test_a_bad_request_is_told_why(url, fields, message):
    answer = post(url, **fields)
    assert answer.status_code == 400 and message in answer.json()["error"]


def test_a_form_is_utf_8_even_if_nothing_is_escaped(url):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    answer = requests.post(f"{url}/translate", "source=en&target=de&q=`café`".encode(), headers=headers, timeout=60)
    assert answer.json() == {"translatedText": "`café`"}


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(url):
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=60) as client:
        client.sendall(b"POST /translate HTTP/1.1\r\nHost: x\r\nContent-Length: 1000000000\r\n\r\n")
        assert client.recv(1000).startswith(b"HTTP/1.1 413")


def test_waiting_requests_share_a_batch_a_refusal_waits_for_none_and_term_finishes_them(trained, sources, tmp_path):
    log = tmp_path / "batches"
    Path("hold").touch()
    with serving(trained, "--char-limit=300", before=gated(log)) as (url, command), ThreadPoolExecutor(9) as clients:
        answers = [clients.submit(post, url, q=sources[0])]
        wait_until(log.exists)
        answers += [clients.submit(post, url, q=source) for source in sources[1:9]]
        wait_until(lambda: len(psutil.Process(command.pid).net_connections()) >= 10)
        assert post(url, q="a" * 301).status_code == 400
        time.sleep(0.5)  # a request that has connected may not have been read yet

        os.kill(command.pid, signal.SIGTERM)
        wait_until(lambda: not address_of(command))
        Path("hold").unlink()
        assert [answer.result().json()["translatedText"] for answer in answers] == load(trained).translate(sources[:9])
        outcome = command.finish()
    assert outcome.code == 0 and re.fullmatch(r"Listening on \S+\n", outcome.err)
    assert log.read_text().split() == ["1", "8"]


def test_an_export_is_served_with_a_glossary_and_a_key(trained, sources, monkeypatch):
    manyheads("export", trained, "--format=ctranslate2", "--output=out")
    Path("terms.tsv").write_text(f"{sources[0].split()[1]}\tWauwau\n")
    monkeypatch.setenv("MANYHEADS_API_KEY", "sesame")
    with serving("out", "--glossary=terms.tsv") as (url, _):
        assert [post(url, q="a", **key).status_code for key in ({}, {"api_key": "sesam"})] == [403, 403]
        answer = LibreTranslateAPI(url, "sesame").translate(sources[0], "en", "de")
    assert "Wauwau" in answer


def test_what_cannot_be_served_is_refused(trained, url, monkeypatch):
    assert "cannot listen on 127.0.0.1" in refused("serve", trained, "--port", url.rpartition(":")[2])
    monkeypatch.setenv("MANYHEADS_API_KEY", " ")
    assert "MANYHEADS_API_KEY is empty" in refused("serve", trained)
