"""`prepare` and `average` on the processes of a job give the bytes that one process does."""

import os
import socket
from pathlib import Path

import pytest
from support.harness import Command, contents, manyheads, pairs_in, small_blocks, tensors, write_pairs

from manyheads import checkpoint


def on_three_workers(*arguments, before):
    """As torchrun would start them."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    def start(rank):
        job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3, "MASTER_PORT": port}
        variables = {name: str(value) for name, value in job.items()}
        variables |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        return Command(*arguments, before=lambda: (os.environ.update(variables), before()))

    return [command.finish() for command in list(map(start, range(3)))]


@pytest.mark.parametrize("settings", [["data.valid=9"], ["data.clean.duplicates=false"]], ids=str)
def test_prepare_gives_the_same_folder(project, settings):
    pairs = pairs_in("train")
    faults = [(source, "") for source, _ in pairs[:7]] + [(source, source) for source, _ in pairs[7:14]]
    faults += [(source, f"{target} " * 9) for source, target in pairs[14:24]]
    write_pairs(Path("more"), [*faults, *pairs_in("test")[:7], *pairs[:50], *(pair[::-1] for pair in pairs)])
    arguments = ("prepare", project, "data.train.1.source=more.en", "data.train.1.target=more.de", *settings)
    arguments += ("data.check_languages=false",)  # the pairs that run the other way only serve to fill more shards
    manyheads(*arguments, "data.dir=one", before=small_blocks)
    outcomes = on_three_workers(*arguments, "data.dir=three", before=small_blocks)
    assert [outcome.code for outcome in outcomes] == [0] * 3, outcomes
    assert contents("three") == contents("one")
    assert len(contents("one", "*.tar")) > 3


def test_prepare_gives_the_same_folder_of_documents(project):
    Path("ids").write_text("".join(f"{line // 7}\n" for line in range(len(pairs_in("train")))))
    arguments = ("prepare", project, "data.train.0.document_ids=ids", "data.context=30", "data.valid=9")
    assert "carry their context" in manyheads(*arguments, "data.dir=one", before=small_blocks).err
    outcomes = on_three_workers(*arguments, "data.dir=three", before=small_blocks)
    assert [outcome.code for outcome in outcomes] == [0] * 3, outcomes
    assert contents("three") == contents("one")


def test_a_fault_that_one_worker_finds_ends_all_with_one_message(project):
    def fail_on_the_last():
        from manyheads.data import shards

        if os.environ["RANK"] == "2":
            shards.write_shards = lambda *_: Path("absent/shard").touch()

    outcomes = on_three_workers("prepare", project, before=fail_on_the_last)
    assert all(outcome.code for outcome in outcomes)
    assert "".join(outcome.err for outcome in outcomes).count("absent/shard: No such file") == 1
    assert not Path("data").exists()


def test_average_gives_the_same_folder(trained):
    def small_files():
        checkpoint.tensors.FILE_BYTES = 20_000
        checkpoint.tensors._LARGEST_PART = 7000

    for name in ("one", "three"):
        Path(name).mkdir()
        Path(name, "checkpoints").symlink_to(trained / "checkpoints")
        Path(name, "config.yaml").write_bytes((trained / "config.yaml").read_bytes())
    manyheads("average", "one", before=small_files)
    assert [outcome.code for outcome in on_three_workers("average", "three", before=small_files)] == [0] * 3
    assert contents("three/model") == contents("one/model")
    assert len(contents("one/model")) > 8
    for name, values in tensors(trained / "model").items():
        assert (tensors(Path("one/model"))[name] == values).all()
