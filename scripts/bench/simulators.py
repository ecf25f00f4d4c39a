"""Envs that wait: steps a second, memory for each env, and what killing their processes costs."""

import argparse
import contextlib
import os
import signal
import statistics
import tempfile
import threading
import time

import gymnasium as gym
import numpy as np
import psutil

STEPS = 10


class Waiting(gym.Env):
    """An episode scores 10 if it has no long step, and 0 otherwise, whatever the actions."""

    observation_space, action_space = gym.spaces.Box(0, STEPS, (1,)), gym.spaces.Discrete(2)

    def __init__(self, seconds=0.125, long_share=0.0):
        self.seconds, self.long_share = seconds, long_share

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.was_quick = 0, True
        return np.float32([0]), {}

    def step(self, action):
        is_long = self.np_random.random() < self.long_share
        time.sleep(self.seconds * (50 if is_long else 1))
        self.time, self.was_quick = self.time + 1, self.was_quick and not is_long
        is_over = self.time == STEPS
        return np.float32([self.time]), 10.0 * (is_over and self.was_quick), is_over, False, {}


def children():
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            is_settled = time.time() - process.create_time() > 3 and process.status() != "stopped"
            found += [process] * (is_settled and "stepping.child" in " ".join(process.cmdline()))
    return found


def trained(preset, settings, callback):
    import distrl

    with tempfile.TemporaryDirectory() as folder:
        own = {"env.id": f"{__file__}:Waiting", "run_dir": f"{folder}/run"} | settings
        run = distrl.train(preset, own, callback=callback, progress=False)
        return run.summary, run.metrics().to_pylist()


def speed(preset, envs, seconds, long_share, duration):
    sizes = []

    def measure(summary):
        if summary["seconds"] > duration - 3 and not sizes:
            sizes.extend(one.memory_full_info() for one in children())

    arguments = {"seconds": seconds, "long_share": long_share}
    settings = {"env.kwargs": arguments, "actors.envs_total": envs, "stop.seconds": duration}
    _, rows = trained(preset, settings, measure)
    # From the first episodes on, which leaves out the start of the envs' processes.
    scores = [row for row in rows if row["name"] == "train/score" and row["seconds"] < duration]
    steps, elapsed = (scores[-1][key] - scores[0][key] for key in ("env_steps", "seconds"))
    possible = envs / seconds / (1 + 49 * long_share)
    weights = np.diff([0] + [row["env_steps"] for row in scores])
    score = np.average([row["value"] for row in scores], weights=weights)
    rss, own = (statistics.mean(getattr(one, x) for one in sizes) / 2**20 for x in ("rss", "uss"))
    print(
        f"{preset}, {envs} envs of {arguments}: {steps / elapsed:.0f} steps/s of {possible:.0f}; "
        f"{rss:.0f} MiB resident and {own:.0f} MiB own for each; "
        f"score {score:.2f}, truly {10 * (1 - long_share) ** STEPS:.2f}"
    )


def chaos(faults):
    rng, seen, done, started = np.random.default_rng(0), set(), threading.Event(), threading.Event()

    def strike():
        started.wait()
        for number in range(faults):
            time.sleep(1.0)
            seen.update(psutil.Process().children(recursive=True))
            os.kill(rng.choice(children()).pid, signal.SIGSTOP if number % 2 else signal.SIGKILL)
        time.sleep(6)
        done.set()

    def goes_on(summary):
        if summary["env_steps"]:
            started.set()
        return not done.is_set()

    threading.Thread(target=strike, daemon=True).start()
    settings = {"env.kwargs.seconds": 0.02, "env.step_timeout_seconds": 2, "eval.every_steps": None}
    settings["stop.seconds"] = 2 * faults
    summary, rows = trained("dqn", settings, goes_on)
    lengths = {row["value"] for row in rows if row["name"] == "train/length"}
    unfinished = summary["env_steps"] - STEPS * summary["episodes"]
    left = [one for one in seen if one.is_running() and one.status() != psutil.STATUS_ZOMBIE]
    print(
        f"{faults} faults, {summary['restarts']} restarts; episodes last {lengths} steps; "
        f"{unfinished} of {summary['env_steps']} steps were in none; {len(left)} processes are left"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["even", "uneven", "chaos"])
    trial = parser.parse_args().trial
    if trial == "even":
        for count in (16, 64):
            speed("dqn", count, 0.125, 0.0, 45)
    elif trial == "uneven":
        for name in ("dqn", "ppo"):
            speed(name, 16, 0.01, 0.05, 45)
    else:
        chaos(50)
