"""Beside sb3-contrib: the seconds of the whole command until PPO with a memory passes a mark, or
the steps a second on connect four."""

import argparse
import tempfile
import time

from harness import HERE, compare, distrl, last_json, peer_python

MEMORY = HERE.parent.parent / "docs/examples/memory.py"
TASKS = {
    "cue": [f"env.id={MEMORY}:Cue", "env.kwargs.delay=20", "stop.score=0.95", "eval.episodes=100"],
    "cartpole": [f"env.id={MEMORY}:cartpole_without_velocities", "stop.score=475"],
}


def ours(*arguments: object) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        distrl("train", *arguments, f"run_dir={folder}")
        return distrl("status", folder, "--json")


def theirs(*arguments: object) -> float:
    return last_json(peer_python("contrib"), HERE / "peer_contrib.py", *arguments)


def to_mark(task: str, seed: int, limit: int) -> str:
    started = time.perf_counter()
    summary = ours("ppo", "agent.recurrent=true", f"seed={seed}", *TASKS[task])
    between, steps = time.perf_counter(), theirs(task, seed, limit)
    return (
        f"seed {seed}: distrl has {summary['best_score']} after {between - started:.0f} s and "
        f"{summary['env_steps']:,} steps; RecurrentPPO {'passes' if steps else 'has not passed'} "
        f"after {time.perf_counter() - between:.0f} s"
    )


def connect_four() -> float:
    """It counts only the learning side's moves, where the peer counts both sides'."""
    env = "env.id=pettingzoo.classic.connect_four_v3:env"
    summary = ours("self-play", env, "stop.seconds=30", "eval.every_steps=null")
    return summary["env_steps"] / summary["seconds"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*TASKS, "connect-four"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    parser.add_argument("--limit", type=int, default=300, help="seconds for RecurrentPPO")
    arguments = parser.parse_args()
    if arguments.task in TASKS:
        for seed in arguments.seeds:
            print(to_mark(arguments.task, seed, arguments.limit), flush=True)
    else:
        contenders = {"distrl": connect_four, "MaskablePPO": lambda: theirs("connect-four")}
        compare(contenders, "MaskablePPO", "steps a second", len(arguments.seeds))
