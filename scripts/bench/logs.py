"""Learning from logs, against true values: policies, intervals, going on online, and loading."""

import argparse
import resource
import runpy
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

KILN_FILE = Path(__file__).resolve().parents[2] / "docs/examples/kiln.py"
KILN = runpy.run_path(str(KILN_FILE))
COLUMNS = {"data.observation": ["Temp", "Price", "Hour"], "data.action": "Burner"}
COLUMNS |= {"data.reward": "Margin", "data.episode": "Batch", "data.time": "Stamp"}
GAMMA = 0.99


def trained(preset, table, settings):
    import distrl

    own = {"runtime": "inline", "run_dir": tempfile.mkdtemp(dir=SCRATCH)} | settings | OVERRIDES
    return distrl.train(preset, own, data=table, progress=False)


def kiln_logs(batches, seed, levels):
    return pa.Table.from_pylist(list(KILN["rows"](batches, seed, levels)))


def true_value(act, episodes=1000):
    """`act` takes columns of temperatures, prices and hours."""
    rng, total = np.random.default_rng(0), 0.0
    temperature = np.linspace(450, 750, episodes)
    for hour in range(KILN["HOURS"]):
        price = rng.uniform(1, 4, episodes)
        burner = np.ravel(
            act({"Temp": temperature, "Price": price, "Hour": np.full(episodes, hour)})
        )
        temperature, margin = KILN["hour"](temperature, price, burner)
        temperature, total = temperature + rng.normal(0, 8, episodes), total + GAMMA**hour * margin
    return total.mean()


class Undisturbed:
    def random(self):
        return 1.0


def controller_value(levels, rng):
    return true_value(lambda seen: [KILN["controller"]([t], rng, levels) for t in seen["Temp"]])


def best_value(levels):
    """By dynamic programming."""
    grid, prices = np.linspace(400, 850, 451), np.linspace(1.05, 3.95, 30)[:, None, None]
    following, margin = KILN["hour"](grid, prices, np.linspace(0, 2, 3 if levels else 41)[:, None])
    noise, value = np.exp(-(((grid - grid[:, None]) / 8) ** 2) / 2), np.zeros(len(grid))
    for _ in range(KILN["HOURS"]):
        later = np.interp(following, grid, noise @ value / noise.sum(1))
        value = (margin + GAMMA * later).max(1).mean(0)
    return value[(grid >= 450) & (grid <= 750)].mean()


def gaps(seeds):
    import distrl

    for levels in (True, False):
        logged, best = controller_value(levels, np.random.default_rng(1)), best_value(levels)
        print(f"never overruled, it would have {controller_value(levels, Undisturbed()):.0f}")
        print(f"levels={levels}: the controller has {logged:.0f}, and the best policy {best:.0f}")
        for seed, preset in ((seed, preset) for seed in seeds for preset in ("iql", "bc")):
            run = trained(preset, kiln_logs(1000, seed, levels), COLUMNS | {"seed": seed})
            value, found = (
                true_value(distrl.load_policy(run).act_batch, 300),
                run.summary["estimate"],
            )
            share, interval = (value - logged) / (best - logged), (found["low"], found["high"])
            print(f"  {preset} {seed}: {value:.0f}, {share:.0%} of the gap; {interval}", flush=True)


def coverage(seeds):
    import distrl

    covered = shown = 0
    for seed in seeds:
        brief = {"seed": seed, "stop.updates": 2000, "learner.lr.steps": 2000}
        run = trained("iql", kiln_logs(200, seed, seed % 2 == 0), COLUMNS | brief)
        value, found = true_value(distrl.load_policy(run).act_batch, 300), run.summary["estimate"]
        covered += found["value"] is not None and found["low"] <= value <= found["high"]
        shown += found["verdict"] == "better"
        print(
            seed,
            round(value),
            {k: found[k] for k in ("low", "high", "logged", "supported")},
            flush=True,
        )
    print(f"of {len(seeds)} intervals, {covered} cover the true value and {shown} show the gain")


def sepsis(seeds):
    """Needs the package icu-sepsis."""
    import gymnasium as gym
    import icu_sepsis  # noqa: F401

    import distrl

    env = gym.make("Sepsis/ICU-Sepsis-v2").unwrapped
    moves, rewards, first = (env.dynamics[key] for key in ("tx_mat", "r_mat", "d_0"))
    for seed in seeds:
        rng, rows = np.random.default_rng(seed), []
        for patient in range(10_000):
            state = rng.choice(len(first), p=first)
            while state < 713:
                action = rng.choice(25, p=env.expert_policy[state])
                after = rng.choice(len(first), p=moves[state, action])
                rows.append(
                    {"id": patient, "s": state, "a": action, "r": rewards[state, action, after]}
                )
                state = after
        names = {
            "data.observation": "s",
            "data.action": "a",
            "data.reward": "r",
            "data.episode": "id",
        }
        own = names | {"data.categories": ["s"], "agent.gamma": 1, "seed": seed}
        run = trained("iql", pa.Table.from_pylist(rows), own)
        policy, known = distrl.load_policy(run), {row["s"] for row in rows}
        acts = [
            policy.act({"s": s}) if s in known else env.expert_policy[s].argmax()
            for s in range(713)
        ]
        chain, pay = moves[range(713), acts], (moves * rewards).sum(2)[range(713), acts]
        value = first[:713] @ np.linalg.solve(np.eye(713) - chain[:, :713], pay)
        found = run.summary["estimate"] | {"differences": None}
        print(f"seed {seed}: survival is {value:.3f}; {found}", flush=True)


def online(seeds):
    """Each mark is about 2.5% below the best score that any run has reached."""
    from distrl.storage.metrics import read_metric

    for levels, preset, mark in ((True, "dqn", 15_500), (False, "sac", 15_900)):
        for seed in seeds:
            env = {"env.id": f"{KILN_FILE}:Kiln", "env.kwargs.levels": levels, "seed": seed}
            table, env["eval.episodes"] = kiln_logs(100, seed, levels), 100
            offline = trained("iql", table, env | COLUMNS | {"stop.updates": 5000})
            env |= {"stop.steps": 20_000, "eval.every_steps": 256, "stop.score": mark}
            going_on = env | COLUMNS | {"init_from": str(offline.path), "data.share": 0.5}
            runs = trained(preset, table, going_on), trained(preset, None, env)
            scores = read_metric(runs[0].path, "eval/score")["value"].to_numpy()
            own = read_metric(offline.path, "eval/score")["value"].to_numpy()
            steps = " against ".join(f"{run.summary['env_steps']:,}" for run in runs)
            print(
                f"{preset} {seed}: iql has at most {own.max():.0f}. Online it starts at "
                f"{scores[0]:.0f}, has at least {scores.min():.0f}, and takes {steps} steps",
                flush=True,
            )


def load(rows, suffix):
    import subprocess
    import sys

    from distrl.config.data import DataSettings
    from distrl.storage.logs.reading import read_logs

    names, file = [f"x{place}" for place in range(16)], f"{SCRATCH}/logs.{suffix}"
    columns = ", ".join(f"round(random() * 100, 3) AS {name}" for name in (*names, "reward"))
    query = f"SELECT {columns}, i % 3 AS a, i // 500 AS e, i AS t FROM range({rows}) AS r(i)"
    writing = (
        "import duckdb, sys; duckdb.execute('SET enable_progress_bar = false; ' + sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", writing, f"COPY ({query}) TO '{file}'"], check=True)
    settings = DataSettings(observation=names, action="a", reward="reward", episode="e", time="t")
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    steps = read_logs(file, settings, None).logs.split(settings.held_out).training.steps
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    seconds, share = time.perf_counter() - started, grown / (rows * 20 * 4)
    print(f"{steps:,} steps in {seconds:.1f} s, in {share:.2f} times the memory of float32 arrays")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["gaps", "coverage", "sepsis", "online", "csv", "parquet"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs=2, default=[21, 24], metavar=("FIRST", "END"))
    parser.add_argument("--rows", type=int, default=10_000_000)
    arguments = parser.parse_args()
    OVERRIDES = dict(one.split("=", 1) for one in arguments.overrides)
    with tempfile.TemporaryDirectory() as SCRATCH:
        if arguments.trial in ("csv", "parquet"):
            load(arguments.rows, arguments.trial)
        else:
            globals()[arguments.trial](range(*arguments.seeds))
