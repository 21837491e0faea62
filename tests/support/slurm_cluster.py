"""A real three-node SLURM cluster on this machine, in private namespaces. Ending its first process removes it all."""

import ctypes
import os
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from support.harness import Command, Outcome, wait_until

NODES = ("node1", "node2", "node3")

SLURM_CONF = """
ClusterName=test
SlurmctldHost=head(10.77.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
ReturnToService=2
SlurmdTimeout=10
MessageTimeout=30
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
MailProg={folder}/mail
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
NodeName=node1 NodeAddr=10.77.0.11 CPUs=4 RealMemory=8000 Gres=gpu:1
NodeName=node2 NodeAddr=10.77.0.12 CPUs=4 RealMemory=8000 Gres=gpu:1
NodeName=node3 NodeAddr=10.77.0.13 CPUs=4 RealMemory=8000 Gres=gpu:1
PartitionName=main Nodes=node[1-2] Default=YES PriorityTier=1
PartitionName=graceful Nodes=node[1-2] PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=node[1-2] PriorityTier=2
PartitionName=three Nodes=ALL PriorityTier=1
"""

# As on many real nodes, a node's own name resolves to a loopback address there.
START = """
set -e
cd "$1"
hostname head
printf '127.0.0.1 localhost\\n10.77.0.1 head\\n10.77.0.11 node1\\n10.77.0.12 node2\\n10.77.0.13 node3\\n' >hosts
echo 'hosts: files' >nsswitch.conf
mount --bind hosts /etc/hosts
mount --bind nsswitch.conf /etc/nsswitch.conf
mount -t tmpfs tmpfs /run
ip link set lo up
ip link add bridge0 type bridge
ip address add 10.77.0.1/24 dev bridge0
ip link set bridge0 up
for n in 1 2 3; do
    ip netns add node$n
    ip link add to-node$n type veth peer name eth0 netns node$n
    ip link set to-node$n master bridge0 up
    ip -n node$n address add 10.77.0.1$n/24 dev eth0
    ip -n node$n link set eth0 up
    ip -n node$n link set lo up
    sed "s/.* node$n/127.0.1.1 node$n/" hosts >hosts-node$n
    mkdir spool-node$n
done
mkdir state
slurmctld -D -c >slurmctld.log 2>&1 &
touch ready
while :; do wait; sleep 1; done
"""

START_NODE = """
hostname "$0"
mount --bind "$1/hosts-$0" /etc/hosts
mount -t tmpfs tmpfs /dev/shm
slurmd -D -N "$0" >>"$1/$0.log" 2>&1 &
"""


def why_unavailable():
    for tool in ("slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter"):
        if not shutil.which(tool):
            return f"{tool} is not installed (Debian: slurm-wlm, iproute2)"
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        return "private namespaces need root"
    return None


class SlurmCluster:
    def __init__(self, folder):
        self.folder = folder
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        (folder / "mail").write_text(f'#!/bin/bash\necho "$*" >>{folder}/mailbox\n')
        (folder / "mail").chmod(0o755)
        (folder / "gpu0").symlink_to("/dev/null")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu0\n")
        private = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._unshare = subprocess.Popen([*private, "bash", "-c", START, "cluster", folder], env=self._environment())
        try:
            wait_until((folder / "ready").exists, 30)
            (self._first,) = psutil.Process(self._unshare.pid).children()
            for node in NODES:
                self.start_node(node)
        except BaseException:
            self.close()
            raise

    def _environment(self):
        return {**os.environ, "SLURM_CONF": str(self.folder / "slurm.conf")}

    def run(self, *command):
        """On the login node."""
        enter = [
            "nsenter",
            f"--target={self._first.pid}",
            "--net",
            "--mount",
            "--uts",
            "--pid",
            f"--wdns={Path.cwd()}",
        ]
        done = subprocess.run(
            [*enter, *map(str, command)], env=self._environment(), capture_output=True, text=True, timeout=200
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

    def ask(self, command):
        outcome = self.run(*shlex.split(command))
        assert outcome.code == 0, outcome.err
        return outcome.out.strip()

    def manyheads(self, *arguments):
        """Run a command on the login node, in a fork, which need not import the package again."""
        return Command(*arguments, before=self._log_in).finish(200)

    def _log_in(self):
        """Move this process to the login node's network and host name, which is all that SLURM's clients need."""
        for kind in ("net", "uts"):
            with Path(f"/proc/{self._first.pid}/ns/{kind}").open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        os.environ.update(self._environment())

    def start_node(self, node):
        self.ask(f"ip link set to-{node} up")
        self.run(
            "nsenter",
            f"--net=/run/netns/{node}",
            "unshare",
            "--uts",
            "--mount",
            "bash",
            "-c",
            START_NODE,
            node,
            self.folder,
        )
        state = ("sinfo", "-h", "-p", "three", "-n", node, "-o", "%t")
        wait_until(lambda: self.run(*state).out.strip() in ("idle", "mix", "alloc"), 90, pause=0.3)

    def processes(self, node):
        wanted = self.ask(f"stat -L -c net:[%i] /run/netns/{node}")
        found = []
        for process in self._everything():
            with suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/ns/net") == wanted:  # noqa: PTH115
                    found.append(process)
        return found

    def _everything(self):
        """The cluster's own processes, and no others: orphans in its PID namespace become the first one's children."""
        return self._first.children(recursive=True)

    def ranks(self, run):
        found = {}
        for process in self._everything():
            with suppress(psutil.Error):
                is_python = str(run / "config.yaml") in process.cmdline() and process.name() != "bash"
                if is_python and "LOCAL_RANK" in (variables := process.environ()):
                    found[int(variables["RANK"])] = process
        return [found[rank] for rank in sorted(found)]

    def snapshots_left(self):
        daemons = [process for process in self._everything() if process.name() == "slurmd"]
        assert len(daemons) == len(NODES)
        return [path for daemon in daemons for path in Path(f"/proc/{daemon.pid}/root/dev/shm").glob("manyheads-*")]

    def cut_link(self, node):
        self.ask(f"ip link set to-{node} down")

    def kill_node(self, node):
        """As a power cut does: the others hear nothing, not even a closed connection."""
        self.cut_link(node)
        while processes := self.processes(node):
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()

    def queue(self):
        return self.ask("squeue --noheader --array --format=%i").split()

    def close(self):
        self._unshare.kill()
        self._unshare.wait()
