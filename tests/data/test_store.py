"""Prepared data on a real HTTP server that misbehaves."""

import random
import re
from http.server import BaseHTTPRequestHandler
from importlib import import_module
from pathlib import Path

import fsspec
import pytest
from support.harness import (
    Command,
    assert_follows,
    assert_same_state,
    contents,
    layout,
    manyheads,
    refused,
    serving,
    term_at,
)

from manyheads import UserError
from manyheads.data import store

RUN = Path("runs/small")


class Storage(BaseHTTPRequestHandler):
    def do_PUT(self):
        if self.headers["Transfer-Encoding"] == "chunked":
            chunks = iter(lambda: self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2], b"")
            content = b"".join(chunks)
        else:
            content = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.fault():
            self.server.files[self.path] = content
            self.answer(201)

    def do_GET(self):
        fault = self.fault()
        content = self.server.files.get(self.path)
        if fault in ("drop", "busy"):
            return self.answer(503) if fault == "busy" else None
        if content is None:
            return self.answer(404)
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        content = content[int(span[1]) : int(span[2]) + 1] if span else content
        if fault == "garble" and span:
            content = content[::-1]
        return self.answer(206 if span else 200, content, len(content) // 2 if fault == "cut" else None)

    def fault(self):
        fault = self.server.next_fault()
        self.server.faults.add(fault)
        return fault

    def answer(self, status, content=b"", cut=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:cut])


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(store, "TRIES", 26)
    monkeypatch.setattr(store, "LONGEST_PAUSE", 0)
    with serving(Storage) as server:
        rng = random.Random(0)
        server.files, server.faults = {}, set()
        server.next_fault = lambda: rng.choice([None, None, None, "drop", "busy", "cut", "garble"])
        yield server


def test_a_run_on_a_store_that_drops_connections_is_the_local_run(project, small, unbroken, server):
    stored = f"data.store={server.address}/set"
    assert Command("train", project, stored, before=term_at(8)).finish().code == 143
    assert {Path(name).name: content for name, content in server.files.items()} == contents(small.parent / "data")
    assert not list(Path("data").glob("*.tar"))
    manyheads("train", project, stored)
    assert_same_state(RUN, unbroken())

    Path("train.en").unlink()  # another machine, with nothing but the store
    manyheads("train", project, stored, "data.dir=elsewhere", "run_dir=other", *layout("data=2"))
    assert_follows(Path("other"), unbroken())
    assert server.faults == {None, "drop", "busy", "cut", "garble"}


def test_a_store_that_fails_loses_nothing_and_is_named(project, server):
    stored = f"data.store={server.address}/set"
    manyheads("prepare", project)
    server.next_fault = lambda: "drop"
    outcome = Command("prepare", project, stored).finish()
    assert (outcome.code, "after 26 tries" in outcome.err, "Traceback" in outcome.err) == (1, True, False)
    assert list(Path("data").glob("*.tar"))

    server.next_fault = lambda: None
    manyheads("prepare", project, "data.seed=2", "data.dir=second")
    manyheads("prepare", project, stored)
    assert "holds other prepared data" in refused("prepare", project, stored, "data.seed=2", "data.dir=second")
    del server.files["/set/train-00000.tar"]
    assert "train-00000.tar is missing" in refused("train", project, stored)


@pytest.mark.parametrize("address", ["pipe:cat x", "simplecache::s3://b/x", "s3://b/x::zip://y", "ssh://host/x"])
def test_only_plain_addresses_are_taken(project, address):
    assert "must be one address" in refused("prepare", project, f"data.store={address}")


def test_an_address_as_a_path_points_to_the_right_keys(project):
    assert "data.store" in refused("prepare", project, "data.dir=s3://bucket/x")


def test_options_in_the_address_reach_the_store_and_a_refusal_is_not_tried_again(monkeypatch):
    calls = []

    class Cloud(fsspec.AbstractFileSystem):
        """It reads an account from the address as adlfs does, and refuses as gcsfs does."""

        @staticmethod
        def _get_kwargs_from_urls(address):
            return {"account": address.partition("@")[2].partition(".")[0]}

        def cat_file(self, path, **_):
            calls.append(self.storage_options["account"])
            raise OSError(f"Forbidden: {path}")

    monkeypatch.setitem(import_module("fsspec.registry")._registry, "abfs", Cloud)
    with pytest.raises(UserError, match="Forbidden"):
        store.Store("abfs://box@mine.example/set").read("manifest.json")
    assert calls == ["mine"]
