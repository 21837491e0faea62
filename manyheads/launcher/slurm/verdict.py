"""What has ended a launch of the ranks, and which nodes are to blame, from the files that it has left."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from manyheads.errors import Damaged
from manyheads.files import Record
from manyheads.training.supervision import Fault, LaunchPlan

_KILLED = 128  # a shell's exit code is this plus the signal's number
_ASKED_TO_END = (130, 143)
_ABORTED = 134  # as NCCL ends a rank whose device has failed, but also one whose peer has


class Verdict(Record):
    """The finding on one launch that has failed."""

    fault: str
    nodes: list[str]  # of the launch, in the order of their ranks
    bad: list[str] = []  # nodes that are left out from now on
    suspects: list[str] = []  # nodes that are left out if they are suspects again
    is_a_hang: bool = False
    saved: int = 0  # the furthest step that the run had saved by then

    @classmethod
    def of(cls, launch: Path, held: Collection[str], ranks_per_node: int) -> Self:
        """Judge the launch in this folder. `held` are the nodes that SLURM still counts as the job's."""
        nodes = LaunchPlan.of(launch).nodes
        if lost := [node for node in nodes if node not in held]:
            return cls(fault=f"SLURM has lost {_named(lost)}", nodes=nodes, bad=lost)
        findings = _findings(launch, nodes, ranks_per_node)
        # What most nodes have in common is no fault of theirs.
        own = [each for each in findings if each.nodes and (len(nodes) == 1 or 2 * len(each.nodes) <= len(nodes))]
        first = (own or findings)[0]
        if not own:
            return cls(fault=first.fault, nodes=nodes, is_a_hang=first.is_a_hang)
        blame = {"bad" if first.is_certain else "suspects": sorted(first.nodes)}
        return cls.model_validate({"fault": first.fault, "nodes": nodes, "is_a_hang": first.is_a_hang, **blame})


class _Finding(NamedTuple):
    """One possible cause."""

    fault: str
    nodes: set[str]
    is_certain: bool = False
    is_a_hang: bool = False


def _findings(launch: Path, nodes: list[str], ranks_per_node: int) -> list[_Finding]:
    """Return the possible causes of a launch's end, the most telling first. The last is always there."""
    faults = _faults(launch)
    lines = map(str.split, (launch / "exits").read_text().splitlines())
    exits = [words for words in lines if len(words) > 1 and words[1].isdigit()]  # a full disk may have cut one
    findings = []

    def of_faults(some: list[Fault]) -> None:
        if some:
            blamed = {nodes[rank // ranks_per_node] for fault in some for rank in fault.ranks}
            findings.append(_Finding(some[0].message, blamed, some[0].is_certain, some[0].is_a_hang))

    of_faults([fault for fault in faults if fault.is_certain])
    ended = {node for node, _, *rank in exits if not rank}  # whose script or torchrun has failed
    if unchecked := {node for node in ended if not (launch / f"checked-{node}").exists()}:
        may_be_the_firsts_fault = unchecked == set(nodes[1:])  # which they have to reach
        findings.append(_Finding(f"{_named(unchecked)} failed the check", unchecked, not may_be_the_firsts_fault))
    codes = [(node, int(code)) for node, code, *_ in exits]
    killed = {node for node, code in codes if code > _KILLED and code not in (*_ASKED_TO_END, _ABORTED)}
    if killed:
        findings.append(_Finding(f"a rank was killed on {_named(killed)}", killed))
    of_faults([fault for fault in faults if fault.is_a_hang and fault.ranks][:1])
    of_faults([fault for fault in faults if fault.ranks and not fault.is_a_hang])
    if aborted := {node for node, code in codes if code == _ABORTED}:
        findings.append(_Finding(f"a rank has aborted on {_named(aborted)}", aborted))
    absent = {node for node in nodes if not (launch / f"started-{node}").exists()}
    if absent and not findings:
        findings.append(_Finding(f"{_named(absent)} cannot write to the run folder, or did not start", absent, True))
    of_faults(faults)
    if silent := ended - {node for node, _, *rank in exits if rank}:
        findings.append(_Finding(f"torchrun has failed on {_named(silent)}", silent))
    return [*findings, _Finding("the ranks have ended, and left no reason", set())]


def _faults(launch: Path) -> list[Fault]:
    """Return the ranks' own accounts, the earliest first."""
    faults = []
    for path in sorted(launch.glob("fault-*.json"), key=lambda path: path.stat().st_mtime_ns):
        with suppress(Damaged):
            faults.append(Fault.read(path))
    return faults


def _named(nodes: Collection[str]) -> str:
    return f"node{'s' if len(nodes) > 1 else ''} {', '.join(sorted(nodes))}"
