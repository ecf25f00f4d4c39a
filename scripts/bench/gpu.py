"""The parts of scripts/gpu-check. Each runs in processes of its own, and may fail alone."""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch
from harness import HERE, PEERS_FOLDER
from speed import updates_per_second

from distrl import machine
from distrl.networks import devices

TESTS = {
    "cached batches equal streamed ones": ["tests/roles/test_cache.py"],
    "the graph equals eager updates, or falls back": ["tests/roles/test_capture.py"],
    "updates match a CPU's": ["tests/networks/test_devices.py"],
    "each agent solves a small game": ["tests/agents/test_contract.py"],
    "PPO's graph equals eager updates": ["tests/agents/test_ppo.py"],
    "R2D2's graph equals eager updates": ["tests/agents/test_r2d2.py"],
    "a user's agent trains": ["tests/test_agent.py"],
    "the pixel presets learn a small game": ["tests/test_presets.py"],
    "actors act on the GPU": ["tests/runtime/test_gpu.py", "-k", "actors"],
    "a GPU's checkpoint resumes on a CPU": ["tests/runtime/test_gpu.py", "-k", "not actors"],
}
BUDGET_SECONDS = 470
ON_GPU = "learner.device=cuda"
UNTIMED = "eval.every_steps=null", "checkpoint.replay=false", "stop.steps=null"


class Failed(Exception):
    pass


class Check:
    def __init__(self, folder: Path) -> None:
        self._folder, self._started = folder, time.monotonic()
        self.failures = 0

    def tests(self) -> None:
        def run(arguments: list[str]) -> str:
            temporary = f"--basetemp={tempfile.mkdtemp(dir=self._folder)}"
            options = "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider", temporary
            return self._run("-m", "pytest", *options, *arguments, seconds=150).split(",")[0]

        with ThreadPoolExecutor(max(1, machine.cores() // 2)) as pool:
            running = {pool.submit(run, arguments): what for what, arguments in TESTS.items()}
            for done in as_completed(running):
                self._row(running[done], done.result)

    def batches(self) -> None:
        """Ape-X's learner, which does not wait for its actors."""
        work = "apex-atari", ON_GPU, "env.id=MsPacmanNoFrameskip-v4", "replay.warmup=10000"
        unit = "batches of 512 a second"
        bare = self._rate("bare loop, graph", unit, lambda: self._bare(*work))
        self._rate("bare loop, eager", unit, lambda: self._bare(*work, "learner.cuda_graph=false"))
        for cache, graph in ((True, True), (True, False), (False, True), (False, False)):
            how = "cached" if cache else "streamed", "graph" if graph else "eager"
            what = f"`apex-atari`, {', '.join(how)}"
            config = *work, f"learner.device_cache={cache}", f"learner.cuda_graph={graph}"
            self._rate(
                what, unit, lambda c=config: self._updates(*c), (bare, "the graph's bare loop")
            )

    def sb3(self) -> None:
        """One update for every 4 steps on both sides. Each may use all the cores."""
        unit, work = "steps a second", ("bench-cnn", ON_GPU)
        peer = [
            self._rate(f"SB3 on `bench-cnn`, {envs} envs", unit, lambda n=envs: self._sb3(n))
            for envs in (1, 8)
        ]
        best = max(filter(None, peer), default=None), "SB3"
        self._rate("bare loop of `bench-cnn`, graph", unit, lambda: 4 * self._bare(*work), best)
        actors = f"actors.count={max(1, machine.cores() - 4)}", "actors.envs_each=8"
        self._rate("`bench-cnn`", unit, lambda: 4 * self._updates(*work, *actors), best)

    def pong(self) -> None:
        def play() -> str:
            started = time.monotonic()
            run, summary = self._train("pong", ON_GPU, "stop.seconds=130", seconds=170)
            took = time.monotonic() - started
            if summary["stop_reason"] != "stop.score":
                raise Failed(f"its best score was {summary['best_score']} after {took:.0f} s")
            score = json.loads(self._run("-m", "distrl", "eval", run, "--episodes", 8, "--json"))
            steps = summary["env_steps"]
            return f"{took:.0f} s and {steps:,} steps; {score['mean']:.1f} over 8 fresh games"

        self._row("`pong` to 19, the whole command", play)

    def _bare(self, *config: str) -> float:
        return float(self._run(HERE / "learner.py", *config, "--seconds", 2, "--unchecked"))

    def _updates(self, *config: str) -> float:
        return updates_per_second(self._train(*config, *UNTIMED, "stop.seconds=14")[0])

    def _sb3(self, envs: int) -> float:
        is_here = importlib.util.find_spec("stable_baselines3")
        python = sys.executable if is_here else PEERS_FOLDER / "sb3/bin/python"
        if not Path(python).exists():
            raise Failed("SB3 is missing. Install stable-baselines3, or run speed.py once")
        return float(
            self._run(HERE / "peer_sb3.py", "bench-cnn", 4, 1, "cuda", envs, python=python)
        )

    def _train(self, *config: str, seconds: float = 70) -> tuple[str, dict]:
        run = tempfile.mkdtemp(dir=self._folder)
        self._run("-m", "distrl", "train", *config, f"run_dir={run}", seconds=seconds)
        return run, json.loads(Path(run, "summary.json").read_text())

    def _run(self, *arguments: object, seconds: float = 60, python: object = sys.executable) -> str:
        """Returns the last line that it printed."""
        seconds = min(seconds, self._started + BUDGET_SECONDS - time.monotonic())
        if seconds <= 0:
            raise Failed("no time was left for it")
        process = subprocess.Popen(
            list(map(str, (python, *arguments))),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            out, errors = process.communicate(timeout=seconds)
        except BaseException as error:
            os.killpg(process.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            raise Failed(
                f"it took more than {seconds:.0f} s", (error.stdout or b"").decode()
            ) from None
        if process.returncode:
            raise Failed(f"exit status {process.returncode}", out + errors)
        return out.splitlines()[-1]

    def _rate(
        self,
        what: str,
        unit: str,
        measure: Callable[[], float],
        beside: tuple[float | None, str] = (None, ""),
    ) -> float | None:
        rates = []

        def words() -> str:
            rates.append(rate := measure())
            ratio = f", {rate / beside[0]:.2f}× {beside[1]}" if beside[0] else ""
            return f"{rate:,.0f} {unit}{ratio}"

        self._row(what, words)
        return rates[0] if rates else None

    def _row(self, what: str, find: Callable[[], str]) -> None:
        details = ""
        try:
            result = find()
        except Exception as error:
            self.failures += 1
            cause, *output = error.args if isinstance(error, Failed) else [repr(error)]
            result, details = f"FAILED: {cause}", "".join(output)[-4000:]
        print(f"| {what} | {result} | {time.monotonic() - self._started:.0f} |")
        print(details, end="", file=sys.stderr)


def main() -> None:
    parts = ["tests", "batches", "sb3", "pong"]
    parser = argparse.ArgumentParser(prog="scripts/gpu-check")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
    wanted = parser.parse_args().parts or parts
    if unknown := set(wanted) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    if why := devices.why_missing("cuda") or devices.why_unusable("cuda"):
        parser.error(f"it needs a GPU that works, and {why}")
    print(f"{devices.card('cuda')}, {machine.cores()} cores, torch {torch.__version__}\n")
    print("| part | result | at second |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        check = Check(Path(folder))
        for part in wanted:
            getattr(check, part)()
    sys.exit(1 if check.failures else 0)


if __name__ == "__main__":
    main()
