"""cluster/slurm.sh under a real Slurm of one node: a time limit, and then a preemption.

Name `warned` or `preempted` to run only that.
It needs root, iproute2, and Debian's slurmctld, slurmd, slurm-client and munge. Slurm and its jobs
live in namespaces that have no route out, and end with this script.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from harness import HERE
from namespaces import enter_namespaces, output, quiet_home, wait_until

CONFIG = """
ClusterName=trial
SlurmctldHost={host}(10.78.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=10.78.0.1 CPUs=2 RealMemory=8000
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
"""
NETWORK = (
    "link set lo up",
    "link add bridge0 type bridge",
    "address add 10.78.0.1/24 dev bridge0",
    "link set bridge0 up",
)
SMALL = "--nodes=1", "--cpus-per-task=2", "--mem=6G", "--gres=none"


def start_slurm(folder: Path) -> None:
    for words in NETWORK:
        output("ip", *words.split())
    Path("slurm.conf").write_text(CONFIG.format(host=socket.gethostname(), folder=folder))
    Path("key").write_bytes(os.urandom(128))
    os.environ.update(quiet_home(folder), SLURM_CONF=str(folder / "slurm.conf"))
    files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    options = [f"--{option}={folder / name}" for option, name in files.items()]
    for name, *words in (
        ["munged", "-F", "--force", *options],
        ["slurmctld", "-D"],
        ["slurmd", "-D"],
    ):
        with Path(f"{name}.out").open("w") as log:
            subprocess.Popen([name, *words], stdout=log, stderr=log)
        time.sleep(1)
    wait_until(lambda: output("sinfo", "--noheader", "--format=%t") == "idle")


def trial(name: str, options: tuple[str, ...], interrupt: Callable[[], object]) -> None:
    """The run is too long for its first job, and the second is told to finish it."""
    settings = "extends: cartpole", f"run_dir: {name}", "stop: {score: null, steps: 10000000}"
    settings += "eval.every_steps: null", "checkpoint.every_seconds: null"
    Path(f"{name}.yaml").write_text("\n".join(settings))
    script = HERE.parent.parent / "cluster/slurm.sh"
    job = output("sbatch", "--parsable", *SMALL, *options, script, f"{name}.yaml")
    file, log = Path(name, "summary.json"), Path(name, "train.log")

    def summary() -> dict:
        return json.loads(file.read_text()) if file.exists() else {}

    wait_until(lambda: summary().get("updates"))
    interrupt()
    wait_until(lambda: summary()["status"] != "running")
    stopped = summary()
    assert stopped["status"] == "interrupted", log.read_text()
    steps = stopped["env_steps"]
    assert stopped["checkpoint_steps"] == steps, log.read_text()
    config = Path(name, "config.yaml")
    config.write_text(config.read_text().replace("steps: 10000000\n", f"steps: {steps + 2000}\n"))
    wait_until(lambda: "JobState=COMPLETED" in output("scontrol", "show", "job", job))
    assert "Restarts=1" in output("scontrol", "show", "job", job)
    assert f"going on from the checkpoint at {steps} steps" in log.read_text()
    print(f"{name}: saved at {steps:,} steps, requeued, {summary()['status']}", flush=True)


def main() -> None:
    enter_namespaces()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        start_slurm(Path(folder))
        urgent = "sbatch", "--partition=high", *SMALL, "--wrap=true"
        trials = {
            "warned": (("--time=4",), lambda: None),
            "preempted": ((), lambda: output(*urgent)),
        }
        for name in sys.argv[1:] or trials:
            trial(name, *trials[name])


if __name__ == "__main__":
    main()
