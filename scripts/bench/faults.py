"""Runs under faults, and what checkpoints cost.

.venv/bin/python scripts/bench/faults.py chaos    # 100 random faults in one CartPole run
.venv/bin/python scripts/bench/faults.py driver   # kills the driver 20 times, and resumes
.venv/bin/python scripts/bench/faults.py atari    # fills 1M transitions, runs on, and SIGTERM
.venv/bin/python scripts/bench/faults.py cost     # throughput with and without checkpoints
"""

import argparse
import contextlib
import errno
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from harness import HERE, compare, distrl
from live import Live, is_alive

CARTPOLE = ["cartpole", "checkpoint.every_seconds=2", "stop.score=null", "stop.steps=null"]
# A tiny network and few updates, so that steps come as fast as they can, and saving is hardest.
ATARI = ["pong", "env.resize=[84,84]", "network.convolutions=[[4,8,8]]", "network.hidden=[32]"]
ATARI += ["replay.capacity=1e6", "replay.samples_per_insert=0.25", "actors.count=2"]
ATARI += ["eval.every_steps=null", "stop.score=null", "stop.steps=null"]

FAULTS = {"kill": 9, "disk": 5, "freeze": 2, "hang": 2, "SIGHUP": 1, "SIGKILL": 1}
"""How many of every 20. The last two hit the driver, and the run is then resumed."""
ROLES = ("actor", "evaluator", "replay", "learner", "coordinator")
SECONDS_OF_PATIENCE, SECONDS_TO_RECOVER = 15, 240
CHAOS = [*CARTPOLE, "checkpoint.every_seconds=1", "max_restarts=1000", "replay.capacity=5e6"]
CHAOS += ["actors.count=2", "actors.envs_each=4", "actors.sync_every_steps=128"]
CHAOS += [f"env.step_timeout_seconds={SECONDS_OF_PATIENCE}", "eval.episodes=4"]
UNDER_WAY = 2 * (128 + 4 * 5)
"""The most steps that are counted and not yet in the replay, or the reverse: a rollout of each
actor, and the n-step window of each of its envs."""
ENCODER = """
import os, time
from pathlib import Path
from torch import nn

class Eyes(nn.Identity):
    def forward(self, seen):
        # Zeros come while a process starts, for which it has many minutes.
        if seen.any():
            Path(__file__).with_name(f"ready-{os.getpid()}").touch()
            if Path(__file__).with_name(f"hang-{os.getpid()}").exists():
                time.sleep(3600)
        time.sleep(0.003)  # It leaves the cores to the processes that restart.
        return seen
"""


def is_running(summary: dict) -> bool:
    return summary["status"] == "running"


def hostile_driver(folder: str, triggers: str) -> None:
    """The command, on a disk that fails when told to, and with 60 s limits cut to save time."""
    from distrl.cli import main
    from distrl.runtime.ray.supervise import supervisor, worker_group

    supervisor.SECONDS_TO_ANSWER = worker_group.LEAST_PATIENCE = SECONDS_OF_PATIENCE
    trigger, rng = Path(triggers, "disk"), random.Random()
    names = ("checkpoints", "metrics", "summary", "best", "last", ".")
    written = tuple(f"{folder}/{name}" for name in names)

    def fail(event: str, arguments: tuple) -> None:
        is_on_disk = event in ("open", "os.listdir", "os.scandir", "os.rename", "os.remove")
        if is_on_disk and str(arguments[0]).startswith(written) and rng.random() < 0.1:
            with contextlib.suppress(FileNotFoundError):
                trigger.unlink()
                number = rng.choice([errno.EIO, errno.ESTALE, errno.EMFILE])
                raise OSError(number, os.strerror(number))

    sys.addaudithook(fail)
    main()


class Victim(Live):
    def __init__(self, folder: Path, triggers: Path) -> None:
        code = f"import faults; faults.hostile_driver({str(folder)!r}, {str(triggers)!r})"
        settings = [*CHAOS, f"run_dir={folder}", f"network.encoder={triggers}/eyes.py:Eyes"]
        self.folder, self.family = folder, set()
        self.process = psutil.Popen(
            [sys.executable, "-c", code, "train", *settings, "--resume"],
            cwd=HERE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        )

    def wait_for(self, condition) -> dict:
        deadline = time.monotonic() + SECONDS_TO_RECOVER
        while not (is_running(summary := self.watch(0.2)) and condition(summary)):
            assert time.monotonic() < deadline, f"the run hangs:\n{self.log()[-3000:]}"
        return summary

    def recovered(self, gone: int | None = None) -> dict:
        """Waits until every role is there, and new updates have reached a checkpoint."""

        def is_whole(summary: dict) -> bool:
            pids = {one["pid"] for one in summary["processes"]}
            return gone not in pids and len(pids) == 7 and summary["actors"] == 2

        then = self.wait_for(is_whole)
        return self.wait_for(
            lambda now: (
                now["updates"] > then["updates"]
                and (now["checkpoint_steps"] or 0) > then["env_steps"]
            )
        )

    def stop(self, number: int) -> None:
        os.killpg(self.process.pid, number) if number == signal.SIGHUP else self.process.kill()
        status = self.process.wait(SECONDS_TO_RECOVER)
        assert status == (129 if number == signal.SIGHUP else -number), self.log()[-3000:]
        deadline = time.monotonic() + 30
        while any(map(is_alive, self.family)):
            assert time.monotonic() < deadline, "a process has outlived its driver"
            time.sleep(0.05)

    def log(self) -> str:
        return (self.folder / "train.log").read_text()


def chaos(folder: Path, rng: random.Random, count: int) -> None:
    """Each fault comes once the run has recovered from the one before. Each kind comes early."""
    rest = rng.sample(list(Counter(FAULTS).elements()) * (count // 20 + 1), count)
    kinds, done, started = [*FAULTS, *rest][:count], Counter(), time.monotonic()
    (triggers := folder / "triggers").mkdir(exist_ok=True)
    (triggers / "eyes.py").write_text(ENCODER)
    live = Victim(folder, triggers)
    after = live.recovered()
    for number, kind in enumerate(kinds, 1):
        before, pid, role = live.watch(rng.uniform(0, 1)), None, "driver"
        if kind == "disk" or rng.random() < 0.5:  # Also while a checkpoint is read.
            (triggers / "disk").touch()
        if kind == "disk":
            live.wait_for(lambda _: not (triggers / "disk").exists())
        elif kind.startswith("SIG"):
            live.stop(signal.Signals[kind])
            live = Victim(folder, triggers)
        else:
            role = rng.choice(["actor", "evaluator", "learner"] if kind == "hang" else ROLES)
            pid = rng.choice([one["pid"] for one in before["processes"] if one["role"] == role])
            if (kind, role) == ("freeze", "evaluator"):
                live.wait_for(lambda _, pid=pid: (triggers / f"ready-{pid}").exists())
            if kind == "hang":
                (triggers / f"hang-{pid}").touch()
            else:
                os.kill(pid, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        after = live.recovered(pid)
        (triggers / f"hang-{pid}").unlink(missing_ok=True)
        done[f"{kind} {role}"] += 1
        lost = missing(after) - missing(before)
        print(f"{number}: {kind} {role}, {after['env_steps']:,} steps, {lost:+} not in replay")
        sys.stdout.flush()
        # A shard loses what it took since the last checkpoint, and the summary lags by 2 s.
        unsaved = before["env_steps"] - before["checkpoint_steps"]
        unsaved += 3 * max(before["steps_per_second"], after["steps_per_second"])
        assert -UNDER_WAY <= lost <= 2 * UNDER_WAY + (unsaved if role == "replay" else 0)
    live.stop(signal.SIGHUP)
    check(folder, live.log(), missing(after))
    summary = distrl("status", folder, "--json")
    score = distrl("eval", folder, "--json", "--episodes", 100, "--trust-code")["mean"]
    print(f"{count} faults in {(time.monotonic() - started) / 60:.1f} minutes: {dict(done)}")
    print(f"{summary['restarts']} restarts; no hang, and no lost checkpoint")
    print(f"{summary['env_steps']:,} steps, {summary['replay_size']:,} of them in the replay")
    print(f"the best policy scores {score} over 100 fresh episodes")


def missing(summary: dict) -> int:
    return summary["env_steps"] - summary["replay_size"]


def check(folder: Path, log: str, lost: int) -> None:
    """Every start went on from the newest checkpoint, and the last one holds what was counted."""
    from distrl.storage.checkpoints.manager import CheckpointManager

    newest = 0
    for word, steps in re.findall(r"(going on from the checkpoint|checkpoint \d+,) at (\d+)", log):
        assert int(steps) >= newest, f"'{word} at {steps}' came after a checkpoint at {newest}"
        newest = int(steps)
    assert not list(folder.rglob("*.damaged"))
    assert not re.search("could not be saved|is damaged|are damaged|fails its checksum", log)
    summary = distrl("status", folder, "--json")
    last = CheckpointManager(folder, sys.exit, is_read_only=True).newest()
    held = sum(pack.end - pack.first for holding in last.replay for pack in holding.chunk_files)
    assert (last.coordinator["env_steps"], held) == (summary["env_steps"], summary["replay_size"])
    assert last.coordinator["updates"] == last.learner["updates"] == summary["updates"]
    assert -UNDER_WAY <= missing(summary) <= lost + UNDER_WAY


def driver(folder: Path, rng: random.Random) -> None:
    longest, saved = 0.0, 0
    for number in range(20):
        live = Live(folder, *CARTPOLE, "checkpoint.every_seconds=0.5")
        if number % 4:
            steps = live.wait_for(is_running)["env_steps"]
            assert steps >= saved, f"it went back to {steps} from {saved}"
            live.wait_for(lambda summary, steps=steps: summary["env_steps"] > steps)
        live.watch(rng.uniform(0, 5 if number % 4 else 10))
        longest = max(longest, live.end(kill=True)[1])
        log = (folder / "train.log").read_text() if (folder / "train.log").exists() else ""
        saved = max(map(int, re.findall(r"checkpoint \d+, at (\d+) steps", log)), default=0)
        print(f"kill {number + 1}: saved at {saved:,} steps", flush=True)
    distrl("resume", folder, f"stop.steps={saved + 5000}")
    print(f"all resumed; the last process outlived its driver by {longest:.1f} s at most")


def atari(folder: Path, minutes: float) -> None:
    live = Live(folder, *ATARI)

    def row() -> None:
        summary = live.summary()
        memory = Counter()
        for one in summary["processes"]:
            memory[one["role"]] += psutil.Process(one["pid"]).memory_full_info().pss >> 20
        with contextlib.suppress(FileNotFoundError):
            memory["disk"] = sum(file.stat().st_size for file in folder.rglob("*")) >> 20
        print(f"{summary['seconds']:.0f} s, {summary['env_steps']:,} steps, MiB: {dict(memory)}")
        sys.stdout.flush()

    live.wait_for(lambda summary: summary["env_steps"] >= 10**6)
    for _ in range(round(minutes)):
        row()
        live.watch(60)
    row()
    print(f"SIGTERM to exit: {live.end()[0]:.1f} s")
    print(*re.findall(r"took (.*) s", (folder / "train.log").read_text()), "s for each checkpoint")


def cost(folder: Path, seconds: float) -> None:
    """On the full replay that `atari` left in the folder, or else on a new one."""

    def rate(*settings: str) -> float:
        with tempfile.TemporaryDirectory(dir=folder.parent) as copy:
            subprocess.run(["cp", "-r", f"{folder}/.", copy], check=True)
            live = Live(Path(copy), *ATARI, *settings)
            first = live.wait_for(is_running)["env_steps"]
            before = live.wait_for(lambda summary: summary["env_steps"] > first + 4000)
            after = live.watch(seconds)
            live.end(kill=True)
        return (after["env_steps"] - before["env_steps"]) / (after["seconds"] - before["seconds"])

    contenders = {
        "no checkpoints": lambda: rate("checkpoint.every_seconds=null", "checkpoint.replay=false"),
        "one every 10 s": lambda: rate("checkpoint.every_seconds=10"),
    }
    compare(contenders, "no checkpoints", "steps/s", rounds=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["chaos", "driver", "atari", "cost"])
    parser.add_argument("--folder", type=Path, help="for the run; by default a temporary one")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=100, help="for chaos")
    parser.add_argument("--minutes", type=float, default=20, help="for atari, once it is full")
    parser.add_argument("--seconds", type=float, default=30, help="for each round of cost")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or Path(temporary, "run")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            if arguments.trial == "atari":
                atari(folder, arguments.minutes)
            elif arguments.trial == "cost":
                cost(folder, arguments.seconds)
            elif arguments.trial == "chaos":
                chaos(folder.absolute(), random.Random(arguments.seed), arguments.faults)
            else:
                driver(folder, random.Random(arguments.seed))
        finally:
            for child in psutil.Process().children():
                child.kill()


if __name__ == "__main__":
    main()
