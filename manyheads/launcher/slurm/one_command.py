"""A command that resumes by itself, such as `translate`, as one SLURM job."""

from collections.abc import Sequence
from pathlib import Path
from shlex import join

from manyheads.launcher.slurm.cluster import Cluster
from manyheads.launcher.slurm.commands import call, sbatch
from manyheads.launcher.slurm.scripts import Scripts
from manyheads.launcher.slurm.sweep import Runs


def submit_command(arguments: Sequence[str], output: Path, cluster: Cluster, nodes: int) -> str:
    """Queue `manyheads` with these arguments as one job, and return a message that names the job and its log.

    The script and the logs go in a folder beside the output.
    """
    folder = Path(f"{output.absolute()}.slurm")
    scripts = Scripts(Runs(folder, []), cluster, nodes)
    path = folder / "translate.sbatch"
    text = scripts.resumable(join(arguments))
    scripts.check_may_write([path])
    call("sbatch", "--test-only", stdin=text, options=scripts.options)
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    scripts.write({path: text})
    job = sbatch(str(path), options=scripts.options)
    return f"Queued as job {job}. Its progress will be in {folder}/logs/translate-{job}.out"
