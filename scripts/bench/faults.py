"""Runs under faults, and what checkpoints cost.

.venv/bin/python scripts/bench/faults.py chaos    # kills 30 random roles of a CartPole run
.venv/bin/python scripts/bench/faults.py driver   # kills the driver 20 times, and resumes
.venv/bin/python scripts/bench/faults.py atari    # fills 1M transitions, runs on, and SIGTERM
.venv/bin/python scripts/bench/faults.py cost     # throughput with and without checkpoints
"""

import argparse
import contextlib
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil
from harness import compare, distrl
from live import Live

CARTPOLE = ["cartpole", "checkpoint.every_seconds=2", "stop.score=null", "stop.steps=null"]
# A tiny network and few updates, so that steps come as fast as they can, and saving is hardest.
ATARI = ["pong", "env.resize=[84,84]", "network.convolutions=[[4,8,8]]", "network.hidden=[32]"]
ATARI += ["replay.capacity=1e6", "replay.samples_per_insert=0.25", "actors.count=2"]
ATARI += ["eval.every_steps=null", "stop.score=null", "stop.steps=null"]


def is_running(summary: dict) -> bool:
    return summary["status"] == "running"


def chaos(folder: Path, rng: random.Random) -> None:
    live, kills = Live(folder, *CARTPOLE, "actors.count=2", "max_restarts=30"), Counter()
    while kills.total() < 30:
        live.wait_for(is_running)
        summary = live.watch(rng.uniform(2, 5))
        victim = rng.choice([one for one in summary["processes"] if one["role"] != "driver"])
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(victim["pid"]).kill()
            kills[victim["role"]] += 1
    during = live.watch(2)
    live.wait_for(lambda summary: is_running(summary) and summary["best_score"] == 500)
    live.end()
    summary, score = (
        distrl("status", folder, "--json"),
        distrl("eval", folder, "--json", "--episodes", 100),
    )
    print(f"killed: {dict(kills)}; {summary['restarts']} restarts")
    print(f"at the last kill: {during['env_steps']:,} steps, best score {during['best_score']}")
    print(f"after {summary['env_steps']:,} steps: {score['mean']} over 100 fresh episodes")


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
            else:
                {"chaos": chaos, "driver": driver}[arguments.trial](
                    folder, random.Random(arguments.seed)
                )
        finally:
            for child in psutil.Process().children():
                child.kill()


if __name__ == "__main__":
    main()
