"""The second part: whole runs on Ray, the tests of a GPU, and last Pong."""

import functools
import importlib.util
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import distrl
from distrl import machine
from scripts.gpu_check.table import Failed, Rate, Table

ROOT = Path(__file__).resolve().parents[2]
PONG_SECONDS = 170
"""They are kept for it, however long the lines before it take."""
UNTIMED = "eval.every_steps=null", "checkpoint.replay=false", "stop.steps=null"
SHRUNK = "replay.capacity=2000", "replay.warmup=200", "learner.batch_size=8", "actors.envs_total=2"
SHRUNK += ("learner.batches_per_call=2",)


def check(table: Table, device: str, is_quick: bool) -> None:
    common = f"learner.device={device}", *(SHRUNK if is_quick else ())
    seconds = 1 if is_quick else 10
    table.deadline -= PONG_SECONDS
    work = (
        "apex-atari",
        "env.id=MsPacmanNoFrameskip-v4",
        *(() if is_quick else ["replay.warmup=10000"]),
    )
    table.row("`apex-atari` on Ray", lambda: updates(seconds, *work, *common))
    if not is_quick and importlib.util.find_spec("stable_baselines3"):
        peer = table.row("SB3 on `bench-cnn`, 8 envs", lambda: sb3(device))
        actors = f"actors.count={max(1, machine.cores() - 4)}", "actors.envs_each=8"
        table.row("`bench-cnn`", lambda: steps(seconds, "bench-cnn", *common, *actors), beside=peer)
    table.row("the tests of a device", lambda: tests(device, is_quick), seconds=200)
    table.deadline += PONG_SECONDS
    table.row(
        "`pong`, the whole command", functools.partial(pong, common, is_quick), 2 * PONG_SECONDS
    )


def updates(seconds: float, preset: str, *overrides: str) -> Rate:
    """For so many seconds from the first that are reported."""
    seen: list[tuple[float, int]] = []

    def goes_on(summary: dict[str, Any]) -> bool:
        if summary["status"] == "running" and summary["updates"] > (seen[-1][1] if seen else 0):
            seen.append((time.monotonic(), summary["updates"]))
        return not seen or seen[-1][0] - seen[0][0] < seconds

    used = distrl.train(preset, [*overrides, *UNTIMED], callback=goes_on).summary["device"]
    how = "cached" if used["cache"] else "streamed", "captured" if used["graph"] else "eager"
    began, first = seen[0]
    ended, last = next(one for one in seen if one[0] - began >= seconds)
    return Rate((last - first) / (ended - began), f"batches a second, {' and '.join(how)}")


def steps(seconds: float, *config: str) -> Rate:
    """As in SB3's run, there is one update for every 4 steps."""
    return Rate(4 * updates(seconds, *config).value, "steps a second")


def sb3(device: str) -> Rate:
    rate = run(ROOT / "scripts/bench/peer_sb3.py", "bench-cnn", 4, 1, device, 8)
    return Rate(float(rate), "steps a second")


def tests(device: str, is_quick: bool) -> str:
    """On a CPU, the same tests as they run there. They are shared out among the cores."""
    pytest = "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"--rootdir={ROOT}"
    where = ROOT / ("tests/roles/test_publisher.py" if is_quick else "tests")
    listed = output_of(*pytest, "--collect-only", "-m", "gpu", where).splitlines()
    names = [f"{ROOT}/{line}" for line in listed if "::" in line]
    if device == "cpu":
        names = [
            name.replace("cuda", "cpu") for name in names if "[cuda" in name or "cuda]" in name
        ]
    if not names:
        raise Failed("pytest found none")
    count = min(len(names), max(1, machine.cores() // 2))
    with ThreadPoolExecutor(count) as pool:
        shares = ([*pytest, f"--basetemp=t{i}", *names[i::count]] for i in range(count))
        lines = list(pool.map(lambda arguments: run(*arguments), shares))
    return f"{sum(int(line.split()[0]) for line in lines)} passed"


def pong(common: tuple[str, ...], is_quick: bool) -> str:
    brief = "stop.steps=600", "eval.episodes=1", "env.kwargs.max_num_frames_per_episode=400"
    started = time.monotonic()
    summary = train(
        "pong", *common, *(brief if is_quick else [f"stop.seconds={PONG_SECONDS - 40}"])
    )
    result = f"after {time.monotonic() - started:.0f} s and {summary['env_steps']:,} steps"
    if not is_quick and summary["stop_reason"] != "stop.score":
        raise Failed(f"it has not reached 19, but {summary['best_score']}, {result}")
    return f"it scores {summary['best_score']:.1f} {result}"


def train(*config: str) -> dict[str, Any]:
    run("-m", "distrl", "train", *config, "run_dir=run")
    return json.loads(Path("run/summary.json").read_text())


def run(*arguments: object) -> str:
    """The last line that Python printed."""
    return output_of(*arguments).splitlines()[-1]


def output_of(*arguments: object) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    print(done.stdout, end="", flush=True)
    if done.returncode:
        raise Failed(f"exit status {done.returncode}")
    return done.stdout
