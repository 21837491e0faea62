"""What is shown or left for others to read holds no password, and nothing that a terminal would obey."""

import base64
import hashlib
import os
import pty
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import yaml
from support.harness import Command, manyheads, pairs_in, serving, without_slurm, write_pairs

from manyheads.checkpoint.run_folder import RunFolder
from manyheads.wording import shortened, without_secrets

SECRET = "S3CR3T"
RUN = Path("runs/small")


class Guarded(BaseHTTPRequestHandler):
    """It keeps files for whoever has both the password and the token."""

    def is_allowed(self):
        self.name, _, query = self.path.partition("?")
        login = "Basic " + base64.b64encode(f"alice:{SECRET}1".encode()).decode()
        return (self.headers["Authorization"], query) == (login, f"token={SECRET}2")

    def do_GET(self):
        status = 403 if not self.is_allowed() else 200 if self.name in self.server.files else 404
        content = self.server.files[self.name] if status == 200 else b""
        if self.name.endswith(".tar") and self.headers["Range"]:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status = 206
            content = content[first : last + 1]
        self.answer(status, content)

    def do_PUT(self):
        chunks = iter(lambda: self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2], b"")
        content = b"".join(chunks)
        if self.is_allowed():
            self.server.files[self.name] = content
        self.answer(201 if self.is_allowed() else 403, b"")

    def answer(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def test_a_secret_in_every_place_that_takes_one_is_in_no_output_and_still_serves(project, monkeypatch):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"MLFLOW_TRACKING_URI": Path("mlruns").absolute().as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    table = "".join(f"{source}\t{target}\n" for source, target in pairs_in("train")).encode()
    cluster = {"time_limit": "60", "env": {"HF_TOKEN": f"{SECRET}3"}}
    cluster["setup"] = [
        f"export OTHER={SECRET}4",
        f"[[ $HF_TOKEN$OTHER == {SECRET}3{SECRET}4 ]] && touch got",
        f"false {SECRET}",
    ]
    Path("cluster.yaml").touch(0o600)
    Path("cluster.yaml").write_text(yaml.safe_dump(cluster))
    said = []

    def run(*arguments, code=0):
        def before():
            without_slurm()
            sys.argv[1:] = map(str, arguments)

        outcome = Command(*arguments, before=before).finish()
        assert outcome.code == code, outcome.err
        said.append(outcome.out + outcome.err)

    with serving(Guarded) as server:
        server.files = {"/p.tsv": table}
        root = server.address.replace("://", f"://alice:{SECRET}1@")
        file = f"{{url: '{root}/p.tsv?token={SECRET}2', sha256: {hashlib.sha256(table).hexdigest()}, name: p.tsv}}"
        settings = [
            *(f"data.train=[{{path: {file}}}]", f"data.store={root}/set?token={SECRET}2", "train.steps=2"),
            f"phases={{after: 1, data: {{train: [{{path: {file}, weight: 2}}]}}}}",
            f"train.trackers=[tensorboard, mlflow, {{name: wandb, settings: {{api_key: {SECRET}5{'a' * 33}}}}}]",
        ]
        run("submit", project, *settings, "--cluster=cluster.yaml", "--dry-run")
        run("run", RUN / "config.yaml")  # as a job does, with a cache that is empty
        run("train", project, *settings, "train.steps=3")
        run("status", RUN)
        run("branch", RUN, "--output=branch")
        run("train", project, *settings, "data.train.0.weight=3", "phases=null", code=2)
        run("prepare", project, f"data.store={root}/set?token=no{SECRET}", "data.dir=other", "run_dir=no", code=2)
        run("prepare", project, settings[0].replace("p.tsv", "q.tsv"), "data.dir=other", "run_dir=no", code=2)
        run("prepare", project, f"data.train.0.source={root}/p.tsv", "run_dir=no", code=2)
    for stage in ("prepare", "train"):
        job = subprocess.run(["bash", RUN / f"slurm/{stage}.sbatch"], capture_output=True, text=True)
        said.append(job.stdout + job.stderr)
        assert "a set-up line failed: false" in job.stdout
    assert Path("got").exists()
    assert RunFolder(Path("branch")).read_config().data.store == f"{root}/set?token={SECRET}2"
    assert [text for text in said if SECRET in text] == []
    holders = {path for path in Path().rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()}
    assert holders == {Path("cluster.yaml"), RUN / "secrets.json", RUN / "slurm/site.sh", Path("branch/secrets.json")}
    assert {path.stat().st_mode & 0o077 for path in holders} == {0}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://TOKEN@host/a.", "at https://***@host/a."),
        ("s3://id:se/cr@t@bucket/x", "s3://***@bucket/x"),
        ('{"url": "http://host/a?sig=1&b=2"}', '{"url": "http://host/a?***"}'),
        ("abfs://box@account.net/x, or write to me@host?", "abfs://box@account.net/x, or write to me@host?"),
    ],
)
def test_only_what_may_be_secret_is_hidden(text, shown):
    assert without_secrets(text) == without_secrets(shown) == shown
    assert "se/" not in shortened(text, 15)


def test_escape_codes_in_users_text_do_not_reach_the_terminal(project):
    write_pairs(Path("test"), [("A \x1b[2J dog", "Ein \x1b]0;t\x07 \x9bHund")])
    write_pairs(Path("train"), [*pairs_in("train"), ("\x1b[2J", "\x1b[2J")])
    outcome = manyheads("run", project, "train.steps=1", "train.validate_every=0", "run_dir=run\x1b[2J")
    assert "A \\x1b[2J dog" in outcome.out
    screen, terminal = pty.openpty()
    manyheads("translate", "run\x1b[2J", stdin="See http://a.b/\x1b[2Jc", before=lambda: os.dup2(terminal, 1))
    shown = os.read(screen, 1 << 16).decode()
    assert "\\x1b[2J" in shown
    assert set(outcome.out + outcome.err + shown + Path("data/report.txt").read_text()).isdisjoint("\x1b\x07\x9b")
