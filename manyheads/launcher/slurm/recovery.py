"""Deciding on a training job's next launch: on which nodes and in which layout, or else to requeue or to give up.

The batch script runs this before each launch, and reads a key and a value from each line that it prints. The script
makes all the calls to SLURM, since Python may be in a container that has none of its commands.
"""

import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import click

from manyheads.checkpoint.launches import launches_of
from manyheads.checkpoint.run_folder import RunFolder
from manyheads.errors import Damaged
from manyheads.launcher.slurm.verdict import Verdict
from manyheads.lease import break_lease
from manyheads.training.supervision import LaunchPlan
from manyheads.wording import plural, safe_to_show

_VERDICT_FILE = "verdict.json"
_FAULTS_TO_BE_LEFT_OUT = 2


@dataclass(frozen=True)
class Allocation:
    """What a job has to train with, and the folder of the launch that is to be planned."""

    run: RunFolder
    launch: Path
    held: list[str]  # the nodes, less any that SLURM has found dead
    wanted: int  # nodes, for the run's own layout
    ranks_per_node: int
    max_retries: int
    hardware: str

    def decide(self) -> dict[str, str]:
        """Judge the launch before, if this attempt has had one, and return what the batch script is to do."""
        verdict = self._judge_last_launch()
        verdicts = self._verdicts()
        left_out = _left_out(verdicts)
        usable = [node for node in self.held if node not in left_out]
        if not verdict and len(usable) < self.wanted:  # SLURM had no others, so these get another chance
            usable = self.held
            if again := left_out & set(usable):
                _say(f"warning: Trying {', '.join(sorted(again))} again, since the job has too few other nodes")
        faults = sum(each.saved == verdicts[-1].saved for each in verdicts)
        fault = verdict.fault if verdict else self._fault_of_last_attempt()
        answer = {"fault": fault, "left_out": ",".join(sorted(left_out)), "reason": ""}
        answer["stall"] = "yes" if verdict and verdict.is_a_hang else ""

        overrides: list[str] = []
        nodes = usable[: self.wanted]
        if verdict and faults > self.max_retries:
            reason = f"Giving up after {plural(faults, 'fault')} with no progress (max_retries): {fault}"
            answer |= {"action": "give up", "reason": reason}
        elif len(nodes) == self.wanted:
            answer["action"] = "train"
        elif smaller := self._smaller_layout(len(usable)):
            answer["action"] = "train"
            count, overrides = smaller
            nodes = usable[:count]
        else:
            answer |= {"action": "requeue", "reason": f"no layout fits on {plural(len(usable), 'node')}"}
        # A fault that comes from a rank's work, or from being the first node, then moves to another node.
        turns = sum(not each.bad for each in verdicts) % max(len(nodes), 1)
        nodes = nodes[turns:] + nodes[:turns]
        # Ranks save the snapshots of their own nodes as they start, but these nodes would have no ranks.
        is_dropping_nodes = answer["action"] != "train" or (bool(overrides) and len(nodes) < len(usable))
        rescuers = (usable or self.held) if verdict and is_dropping_nodes and self._has_unsaved_steps() else []
        if verdict and answer["action"] == "train":
            _say(f"Starting the ranks again on {plural(len(nodes), 'node')}: {' '.join([','.join(nodes), *overrides])}")
        self.launch.mkdir(parents=True, exist_ok=True)
        LaunchPlan(nodes=nodes, allocated=len(self.held), overrides=overrides, recovery=fault).write(
            self.launch / "plan.json"
        )
        return answer | {"nodes": " ".join(nodes), "rescuers": " ".join(rescuers), "overrides": " ".join(overrides)}

    def _judge_last_launch(self) -> Verdict | None:
        """Record the verdict on this attempt's last launch, whose ranks have all been ended, and return it."""
        number = int(self.launch.name.removeprefix("launch-"))
        if not number:
            return None
        last = self.launch.with_name(f"launch-{number - 1}")
        earlier = self._verdicts()
        verdict = Verdict.of(last, self.held, self.ranks_per_node)
        saved = [launch.saved for launch in launches_of(self.run.path)[-1:]]
        verdict.saved = max(self.run.last_step(), *saved, *(each.saved for each in earlier), 0)
        verdict.write(last / _VERDICT_FILE)
        break_lease(self.run / ".lease", LaunchPlan.of(last).nodes[0])
        _say(f"error: {verdict.fault}")
        for node in sorted(_left_out([*earlier, verdict]) - _left_out(earlier)):
            _say(f"Leaving out node {node} from now on")
        return verdict

    def _verdicts(self) -> list[Verdict]:
        """Return the verdicts of all this job's attempts, the one with the most progress last."""
        verdicts = []
        for path in self.launch.parents[1].glob(f"*/launch-*/{_VERDICT_FILE}"):
            with suppress(Damaged):
                verdicts.append(Verdict.read(path))
        return sorted(verdicts, key=lambda verdict: verdict.saved)

    def _fault_of_last_attempt(self) -> str:
        """Return a phrase if the run's last launch, in an earlier attempt, did not end in good order."""
        has_failed = any(not launch.has_ended for launch in launches_of(self.run.path)[-1:])
        return "the job was requeued or submitted again after a fault" if has_failed else ""

    def _has_unsaved_steps(self) -> bool:
        return any(launch.step > self.run.last_step() for launch in launches_of(self.run.path)[-1:])

    def _smaller_layout(self, nodes: int) -> tuple[int, list[str]] | None:
        """Return how many of these nodes to use, and the overrides of their best layout, if any layout fits."""
        from manyheads.launcher.slurm.refit import best_layout  # it brings in torch, which takes seconds

        return best_layout(self.run, nodes, self.ranks_per_node, self.hardware) if nodes else None


def _left_out(verdicts: list[Verdict]) -> set[str]:
    """Return the nodes that were found bad, or that were suspected too often.

    Faults with the same ranks count as one, since they may come from those ranks' work. A lone node has no others.
    """
    places: dict[str, set] = defaultdict(set)
    for number, verdict in enumerate(verdicts):
        for node in verdict.suspects:
            places[node].add(verdict.nodes.index(node) if len(verdict.nodes) > 1 else f"launch {number}")
    often = {node for node in places if len(places[node]) >= _FAULTS_TO_BE_LEFT_OUT}
    return often | {node for verdict in verdicts for node in verdict.bad}


def _say(text: str) -> None:
    print(safe_to_show(text), file=sys.stderr)


@click.command()
@click.argument("run", type=Path)
@click.argument("launch", type=Path)
@click.argument("held", nargs=-1)
@click.option("--wanted", type=int, required=True)
@click.option("--ranks-per-node", type=int, required=True)
@click.option("--max-retries", type=int, required=True)
@click.option("--hardware", default="")
def main(
    run: Path, launch: Path, held: tuple[str, ...], wanted: int, ranks_per_node: int, max_retries: int, hardware: str
) -> None:
    """Print the decision on a job's next launch."""
    allocation = Allocation(RunFolder(run), launch, list(held), wanted, ranks_per_node, max_retries, hardware)
    for key, value in allocation.decide().items():
        print(key, " ".join(safe_to_show(value).split()))


if __name__ == "__main__":
    main()
