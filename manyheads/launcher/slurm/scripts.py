"""The batch scripts of a chain, from the templates in `slurm/templates`. Every value goes in quoted, as text."""

import json
import math
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from shlex import join, quote
from string import Template

from manyheads.config.loading import shipped_folder
from manyheads.config.schema import Config
from manyheads.errors import UserError
from manyheads.files import cache_folder, write_text
from manyheads.launcher.slurm.alerts import ALERTS_VARIABLE
from manyheads.launcher.slurm.chain import SHARED_STAGES, job_name
from manyheads.launcher.slurm.cluster import Cluster
from manyheads.launcher.slurm.sweep import Runs
from manyheads.ranks.layout import decoding_bytes, decoding_layout
from manyheads.training.stopping import SAVE_MINUTES_VARIABLE

DEFERRED_CONFIG = "slurm/config.yaml"
_MARK = "Written by `manyheads submit`"  # as the templates have it
_MOST_REQUEUES = 200
_MOST_READERS_A_NODE = 8  # each reads all the text


class _Template(Template):
    """A template whose placeholders start with `@@`, since a shell script is full of `$`."""

    delimiter = "@@"


@dataclass(frozen=True)
class Scripts:
    """The maker of one submission's batch scripts, for these runs on this many nodes of a cluster."""

    runs: Runs
    cluster: Cluster
    nodes: int
    defers_config: bool = False  # it becomes the run's only when a script runs

    def __post_init__(self) -> None:
        if re.search(r"[\x00-\x1f\x7f\\]", str(self.runs.folder)):
            raise UserError(
                f"run_dir={str(self.runs.folder)!r}: SLURM cannot write logs to a path with a line break, "
                "another control character or a backslash"
            )

    @property
    def name(self) -> str:
        """The folder's name, made safe to be part of a job's name."""
        return re.sub(r"[^A-Za-z0-9_.-]", "_", self.runs.folder.name)[:60]

    @cached_property
    def options(self) -> set[str]:
        """The names of the sbatch options that the scripts set, for any of the jobs."""
        gpus = self.cluster.gpus_per_node
        lines = [
            line
            for stage in ("prepare", "train", "evaluate")
            for line in (*self._directives(stage, self.nodes, gpus), *self.cluster.request(stage).sbatch)
        ]
        return {option for line in lines for option in re.findall(r"(?<!\S)(--[\w-]+|-\w)", line)}

    @property
    def _site_file(self) -> Path:
        """The file with the cluster file's `env` and `setup`, which each script reads."""
        return self.runs.folder / "slurm" / "site.sh"

    @property
    def _site_variables(self) -> dict[str, str]:
        """The variables that may hold secrets."""
        alerts = self.cluster.alerts
        return self.cluster.env | ({ALERTS_VARIABLE: "\n".join(alerts)} if alerts else {})

    def check_may_write(self, paths: Iterable[Path]) -> None:
        """Refuse to replace a script of the user's own."""
        for path in (*paths, self._site_file):
            if path.exists() and _MARK.encode() not in path.read_bytes():
                raise UserError(f"{path} is not from manyheads and would be replaced. Move it, or choose another place")

    def write(self, texts: dict[Path, str]) -> None:
        """Write these scripts, and the cluster file's `env` and `setup` for them to read. Any may hold secrets."""
        exports = [f"export {name}={quote(value)}" for name, value in self._site_variables.items()]
        if exports or self.cluster.setup:
            lines = [f"# The cluster file's `env` and `setup`. {_MARK}.", *exports, *self.cluster.setup, "true"]
            texts = {self._site_file: "\n".join(lines) + "\n"} | texts
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, text, is_private=True)

    def render(self, stage: str) -> str:
        """Return the text of the batch script for a stage: translate, prepare, train or evaluate."""
        if stage == "translate":
            return self.resumable('prepare "$run/config.yaml" --model-work')
        return {"prepare": self._prepare, "train": self._train, "evaluate": self._evaluate}[stage]()

    def resumable(self, arguments: str) -> str:
        """Return a batch script that runs `manyheads` with these arguments on every rank, to decode a corpus.

        The command goes on from what it has written, so at its time limit the job need only be requeued.
        """
        cluster = self.cluster
        requeue = f'((${{SLURM_RESTART_COUNT:-0}} < {_MOST_REQUEUES})) && scontrol requeue "$SLURM_JOB_ID"'
        commands = [
            f"trap '{requeue} && sleep 600' USR1",
            f"on_all_nodes {cluster.ranks} {arguments} &",
            "wait $!",
        ]
        values = {"purpose": "Decodes a corpus, and is requeued at its time limit", "commands": "\n".join(commands)}
        signal = f"--signal=B:USR1@{cluster.save_seconds}"
        return self._fill("step", "translate", self.nodes, cluster.gpus_per_node, [signal], **values)

    def _prepare(self) -> str:
        """Return the batch script that prepares the data, with no GPUs."""
        nodes = self.cluster.prepare.nodes or 1
        ranks = min(self.cluster.request("prepare").cpus_per_node or 1, _MOST_READERS_A_NODE)
        commands = ["export CUDA_VISIBLE_DEVICES="] if nodes > 1 else []
        commands.append(self._manyheads('prepare "$run/config.yaml"', nodes, ranks))
        return self._fill("step", "prepare", nodes, 0, [], purpose="Prepares the data", commands="\n".join(commands))

    def _train(self) -> str:
        """Return the batch script that trains, and that is warned to save before its time limit."""
        cluster = self.cluster
        survival = [f"--signal=B:USR1@{cluster.save_seconds}", "--no-kill"]
        settings = ("save_seconds", "meet_seconds", "max_retries", "max_stalls", "gpus_per_node", "min_bandwidth")
        return self._fill(
            "train",
            "train",
            self.nodes + cluster.spare_nodes,
            cluster.gpus_per_node,
            survival,
            **{name: str(getattr(cluster, name)) for name in (*settings, "spare_nodes")},
            ranks_per_node=str(cluster.ranks),
            interface=quote(cluster.network_interface or ""),
            snapshot_dir=quote(cluster.snapshot_dir or ""),
            hardware=quote(json.dumps(cluster.hardware_figures) if cluster.hardware_figures else ""),
            python_here=join(self._python_on_one_node()),
            mail=join(self._messenger_options()),
        )

    def _python_on_one_node(self) -> list[str]:
        """Return the words by which the training script runs Python itself. Only `srun` can enter Pyxis's container."""
        container = self.cluster.container
        alone = ["--overlap", "--nodes=1", "--ntasks=1"]
        srun = [*self._srun_command("train"), *alone] if container and container.runtime == "pyxis" else []
        return [*srun, *self._python_command(gpus=0)]

    def _messenger_options(self) -> list[str]:
        """Return sbatch's options for a job that is queued and cancelled only so that SLURM mails its name."""
        if not self.cluster.mail_user:
            return []
        request = self.cluster.request("prepare")
        options = request.model_dump(include={"partition", "account", "qos", "constraint"}, exclude_none=True)
        options |= {"time": 1, "output": "/dev/null", "mail-user": self.cluster.mail_user, "mail-type": "END,FAIL"}
        return [f"--{name}={value}" for name, value in options.items()]

    def _evaluate(self) -> str:
        """Return the batch script that averages the checkpoints and scores the result, on as few nodes as serve.

        Without gradients and the optimizer's state, the weights need an eighth of training's memory.
        """
        cluster = self.cluster
        configs = self.runs.configs
        nodes = cluster.evaluate.nodes or min(max(map(self._nodes_to_decode, configs)), self.nodes)
        tensor, pipeline = self._decoding_split(nodes * cluster.ranks)
        steps = ['average "$run"']
        if all(config.data.test or config.data.valid for config in configs):
            steps.append(f'evaluate "$run" --tensor {tensor} --pipeline {pipeline}')
        commands = "\n".join(self._manyheads(arguments, nodes, cluster.ranks) for arguments in steps)
        gpus = cluster.gpus_per_node if nodes > 1 else min(tensor * pipeline, cluster.gpus_per_node)
        purpose = "Averages the checkpoints and scores the result"
        return self._fill("step", "evaluate", nodes, gpus, [], purpose=purpose, commands=commands)

    def _decoding_split(self, ranks: int) -> tuple[int, int]:
        """Return the tensor and pipeline degrees to decode with. One script serves all the runs of a sweep."""
        configs = self.runs.configs
        layouts = [decoding_layout(config, ranks) for config in configs]
        tensor = math.gcd(*(layout.tensor for layout in layouts))
        most_ranks = max(layout.tensor * layout.pipeline for layout in layouts)
        pipeline = min(most_ranks // tensor, *(config.model.depth for config in configs))
        return tensor, math.gcd(pipeline, ranks // tensor)

    def _nodes_to_decode(self, config: Config) -> int:
        """Return the fewest nodes, as a power of two, whose GPUs the 16-bit weights leave half empty.

        The doubling stops once it reaches the training job's nodes. With unknown GPUs, the answer is 1.
        """
        hardware = self.cluster.hardware
        if not hardware:
            return 1
        nodes = 1
        while nodes < self.nodes:
            if 2 * decoding_bytes(config, decoding_layout(config, nodes * self.cluster.ranks)) <= hardware.usable_bytes:
                break
            nodes *= 2
        return nodes

    @staticmethod
    def _manyheads(arguments: str, nodes: int, ranks_per_node: int) -> str:
        """Return the script's line that runs `manyheads` with these arguments, on one node or on all of several."""
        if nodes > 1:
            return f"on_all_nodes {ranks_per_node} {arguments}"
        return f'"${{srun[@]}}" "${{python[@]}}" -m manyheads {arguments}'

    def _fill(self, template: str, stage: str, nodes: int, gpus: int, extra_options: list[str], **values: str) -> str:
        """Return a stage's script from the named template. `values` fill the placeholders that only that one has."""
        cluster = self.cluster
        options = [*self._directives(stage, nodes, gpus), *extra_options, *cluster.request(stage).sbatch]
        configs = self.runs.configs[:1] if stage in SHARED_STAGES else self.runs.configs
        setup = self._exports(stage, nodes)
        if self.defers_config:  # only once, or a later attempt would undo what `change` has recorded since
            setup.append(f'[[ ! -e $run/{DEFERRED_CONFIG} ]] || mv "$run/{DEFERRED_CONFIG}" "$run/config.yaml"')
        if self._site_variables or cluster.setup:
            setup.append(f"source {quote(str(self._site_file))}")
        text = (shipped_folder("slurm") / "templates" / f"{template}.sbatch").read_text()
        return _Template(text).substitute(
            directives="\n".join(f"#SBATCH {option}" for option in options),
            runs="\n".join(f"    {quote(str(config.run_dir))}" for config in configs),
            setup="\n".join(setup),
            srun=join(self._srun_command(stage)),
            python=join(self._python_command(gpus)),
            **values,
        )

    def _srun_command(self, stage: str) -> list[str]:
        """Return the words of the `srun` that starts a stage's tasks, in the container if that is Pyxis's."""
        words = ["srun", "--export=ALL"]
        cpus = self.cluster.request(stage).cpus_per_node
        if cpus:  # some versions of srun do not inherit it from sbatch
            words.append(f"--cpus-per-task={cpus}")
        container = self.cluster.container
        if container and container.runtime == "pyxis":
            words.append(f"--container-image={container.image}")
            if container.mounts:
                words.append(f"--container-mounts={','.join(container.mounts)}")
        return words

    def _python_command(self, gpus: int) -> list[str]:
        """Return the words that start Python on a node, in the container if that is Apptainer's or Singularity's."""
        container = self.cluster.container
        python = self.cluster.python or ("python" if container else sys.executable)
        if not container or container.runtime == "pyxis":
            return [python]
        gpu_flags = ["--nv"] if gpus else []
        binds = [f"--bind={mount}" for mount in container.mounts]
        return [container.runtime, "exec", *gpu_flags, *binds, container.image, python]

    def _directives(self, stage: str, nodes: int, gpus: int) -> list[str]:
        """Return the sbatch options that manyheads sets for a stage's job, with this many GPUs on each node."""
        request = self.cluster.request(stage)
        is_array = self.runs.is_sweep and stage not in SHARED_STAGES
        logs = Path(str(self.runs.folder).replace("%", "%%")) / "logs"
        options = {
            "job-name": job_name(stage, self.name),
            "partition": request.partition,
            "account": request.account,
            "qos": request.qos,
            "constraint": request.constraint,
            "array": f"0-{len(self.runs.configs) - 1}" if is_array else None,
            "nodes": nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": request.cpus_per_node,
            "gres": ":".join(filter(None, ["gpu", self.cluster.gpu_type, str(gpus)])) if gpus else None,
            "mem": request.memory,
            "time": request.time_limit,
            "output": logs / f"{stage}-{'%A_%a' if is_array else '%j'}.out",
            "open-mode": "append",
            "mail-user": self.cluster.mail_user if stage != "train" else None,  # which tells of its own events
            "mail-type": self.cluster.mail_user and {"train": None, "evaluate": "END,FAIL"}.get(stage, "FAIL"),
        }
        return [*(f"--{name}={_for_sbatch(str(value))}" for name, value in options.items() if value), "--requeue"]

    def _exports(self, stage: str, nodes: int) -> list[str]:
        """Return the `export` lines of the variables that manyheads sets for a stage's job."""
        cluster = self.cluster
        variables = {"MANYHEADS_CACHE": str(cache_folder().absolute()), "PYTHONUNBUFFERED": "1"}
        if stage in ("train", "translate") and cluster.cpus_per_node:
            variables["OMP_NUM_THREADS"] = str(max(cluster.cpus_per_node // cluster.ranks, 1))
        if stage == "train" and cluster.save_minutes:
            variables[SAVE_MINUTES_VARIABLE] = f"{cluster.save_minutes:g}"
        if cluster.network_interface and (stage == "train" or nodes > 1):
            variables |= dict.fromkeys(["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"], cluster.network_interface)
        return [f"export {name}={quote(value)}" for name, value in variables.items()]


def _for_sbatch(value: str) -> str:
    """Return a value quoted for an #SBATCH line.

    sbatch reads quotes much as a shell does, but takes a backslash as an escape inside them too.
    """
    return quote(value.replace("\\", "\\\\"))
