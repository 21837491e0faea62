"""The cluster file: what to ask SLURM for, and how to start Python there."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from manyheads.backends.gpus import find_gpu
from manyheads.config.limits import MOST_RANKS, MOST_RANKS_A_NODE
from manyheads.config.loading import find_shipped, shipped_folder
from manyheads.config.reading import read_yaml, validate
from manyheads.config.section import Section
from manyheads.planner.hardware import Hardware

Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$")]  # an #SBATCH line cannot hold a line break
TimeLimit = Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$")]

# Options that the chain depends on, or that have a key of their own which the checks read.
_OURS = "nodes|ntasks|ntasks-per-node|array|dependency|signal|requeue|no-requeue|output|error|job-name|time|hold|wait"


class Container(Section):
    """The container that the jobs run Python in."""

    runtime: Literal["apptainer", "singularity", "pyxis"]
    image: Line
    mounts: list[Annotated[Line, Field(pattern=r"^[^,\x00-\x1f]+$")]] = []


class Resources(Section):
    """What a job asks SLURM for, apart from its nodes and GPUs."""

    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    cpus_per_node: PositiveInt | None = None
    memory: Line | None = None
    time_limit: TimeLimit | None = None
    sbatch: list[Annotated[Line, Field(pattern=r"^-[^\x00-\x1f]+$")]] = []

    @model_validator(mode="after")
    def _extra_lines_are_extra(self) -> Self:
        """Refuse an `sbatch` line that sets an option which manyheads sets itself."""
        for line in self.sbatch:
            if re.match(rf"--({_OURS})([= ]|$)|-[NnadoeJtHW]", line):
                raise ValueError(f"sbatch: {line} is set by manyheads, from --nodes, --sweep or a key of this file")
        return self


class StepRequest(Resources):
    """How the prepare or the evaluate job's request differs from the training job's."""

    nodes: Annotated[int, Field(gt=0, le=MOST_RANKS)] | None = None


class Cluster(Resources):
    """A cluster file: the training job's request, the nodes' hardware, and how to start and restart a job there."""

    time_limit: TimeLimit
    gpus_per_node: Annotated[int, Field(ge=0, le=MOST_RANKS_A_NODE)] = 0
    gpu_type: Line | None = None
    gpu: str | None = None  # this and the next three keys are for the planner
    gpu_memory: PositiveFloat | None = None
    link_bandwidth: PositiveFloat | None = None
    network_bandwidth: PositiveFloat | None = None
    ranks_per_node: Annotated[int, Field(gt=0, le=MOST_RANKS_A_NODE)] | None = None
    setup: list[str] = Field([], repr=False)
    python: Line | None = None
    container: Container | None = None
    network_interface: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str] = Field({}, repr=False)
    save_seconds: Annotated[int, Field(gt=0, le=65535)] = 300
    save_minutes: PositiveFloat | None = 30
    meet_seconds: PositiveInt = 300
    min_bandwidth: NonNegativeFloat = 0
    spare_nodes: Annotated[int, Field(ge=0, le=MOST_RANKS)] = 0
    snapshot_dir: Annotated[Line, Field(pattern=r"^/[^\x00-\x1f\x7f]*$")] | None = "/dev/shm"
    mail_user: Line | None = None
    alerts: list[Line] = Field([], repr=False)
    max_retries: NonNegativeInt = 5
    max_stalls: PositiveInt = 3
    prepare: StepRequest = StepRequest()
    evaluate: StepRequest = StepRequest()

    @property
    def ranks(self) -> int:
        """The count of ranks on each node."""
        return self.ranks_per_node or self.gpus_per_node or 1

    @property
    def hardware_figures(self) -> tuple | None:
        """The arguments of `Hardware.of`, or None if the file does not say enough of its GPUs."""
        name = self.gpu or (self.gpu_type if find_gpu(self.gpu_type or "") else None)
        if not (self.gpus_per_node and (name or self.gpu_memory)):
            return None
        return name, self.gpu_memory, self.gpus_per_node, self.link_bandwidth, self.network_bandwidth

    @property
    def hardware(self) -> Hardware | None:
        """The hardware for the planner, if it is known."""
        return Hardware.of(*self.hardware_figures) if self.hardware_figures else None

    def request(self, stage: str) -> Resources:
        """Return what this stage's job asks for: the training job's request, with the changes given for the stage."""
        if stage in ("train", "translate"):
            return self
        return self.model_copy(update=getattr(self, stage).model_dump(exclude_unset=True, exclude={"nodes"}))

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        """Refuse a count of ranks that is not the count of GPUs, and a time limit that leaves no time to train."""
        if self.gpus_per_node and self.ranks != self.gpus_per_node:
            raise ValueError("ranks_per_node is for nodes with no GPU: with GPUs there is a rank for each")
        # SLURM may send its warning a minute early.
        if 0 < _seconds(self.time_limit) <= self.save_seconds + 60:
            raise ValueError(
                f"time_limit={self.time_limit} leaves no time to train before save_seconds={self.save_seconds}"
            )
        return self


def load_cluster(name: str) -> Cluster:
    """Read a cluster file from its path, or a shipped example by its name."""
    path = find_shipped(name, Path(name), shipped_folder("slurm") / "clusters", "cluster")
    return validate(Cluster, read_yaml(path), path)


def _seconds(limit: str) -> int:
    """Return a time limit in seconds. SLURM's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    days, _, rest = limit.rpartition("-")
    parts = [int(part) for part in rest.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
