"""A temporary single-node SLURM cluster on the loopback interface."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

PATH = f"{os.environ['PATH']}:/usr/sbin"
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
MAX_ARRAY_SIZE = 3


def wait_until(condition, description, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.2)


class Cluster:
    def __init__(self, directory):
        self.directory = directory
        # Exclude the settings of any enclosing SLURM allocation.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH"))}
        self.environment = {**inherited, "PATH": PATH, "SLURM_CONF": str(directory / "slurm.conf")}

    def run(self, *arguments):
        process = subprocess.run(
            arguments, env=self.environment, capture_output=True, text=True, timeout=60
        )
        return process.stdout

    def wait_for_queue(self):
        wait_until(lambda: not self.run("squeue", "--noheader"), "the queue to empty")


@contextmanager
def start_cluster():
    missing = [name for name in PROGRAMS if not shutil.which(name, path=PATH)]
    assert not missing, f"no {missing}: install slurmctld, slurmd, slurm-client and munge"
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dia-slurm-")))
        directory.chmod(0o755)  # munged requires a world-accessible socket directory
        cluster = Cluster(directory)
        (directory / "slurm.conf").write_text(_build_configuration(directory))
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(os.urandom(128))
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        munge = [f"--{option}={directory}/munge.{suffix}" for option, suffix in files.items()]
        stack.enter_context(_run_daemon(cluster, "munged", "--foreground", *munge))
        wait_until((directory / "munge.socket").exists, "munged", 10)
        stack.enter_context(_run_daemon(cluster, "slurmctld", "-D"))
        stack.enter_context(_run_daemon(cluster, "slurmd", "-D", "-N", "node"))
        wait_until(
            lambda: "idle" in cluster.run("sinfo", "--noheader", "--format=%T").split(), "the node"
        )
        stack.callback(cluster.wait_for_queue)
        stack.callback(cluster.run, "scancel", "--partition=test")
        yield cluster


@contextmanager
def _run_daemon(cluster, name, *arguments):
    log = cluster.directory / f"{name}.log"
    with log.open("w") as output_stream:
        process = subprocess.Popen(
            [name, *arguments], env=cluster.environment, stdout=output_stream, stderr=output_stream
        )
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        print(f"--- {name}\n{log.read_text()[-3000:]}")  # pytest shows it on failure


def _build_configuration(directory):
    with socket.socket() as first, socket.socket() as second:
        for listener in (first, second):
            listener.bind(("127.0.0.1", 0))
        ports = first.getsockname()[1], second.getsockname()[1]
    for name in ("state", "spool"):
        (directory / name).mkdir()
    settings = {
        "ClusterName": "dia",
        "SlurmctldHost": f"{socket.gethostname().partition('.')[0]}(127.0.0.1)",
        "SlurmctldPort": ports[0],
        "SlurmdPort": ports[1],
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "SlurmUser": getpass.getuser(),
        "SlurmdUser": getpass.getuser(),
        "AuthInfo": f"socket={directory}/munge.socket",
        "StateSaveLocation": directory / "state",
        "SlurmdSpoolDir": directory / "spool",
        "SlurmctldPidFile": directory / "slurmctld.pid",
        "SlurmdPidFile": directory / "slurmd.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "MaxArraySize": MAX_ARRAY_SIZE,
        "NodeName": "node NodeAddr=127.0.0.1 CPUs=2",
        "PartitionName": "test Nodes=node Default=YES",
    }
    return "".join(f"{name}={value}\n" for name, value in settings.items())
