"""Steps a second against the number of actors, on an env that sleeps 10 ms a step.

    .venv/bin/python scripts/bench/scaling.py --plot docs/scaling.png

Each line is one run, which `distrl scale` takes from count to count with no restart. Each actor has
one env, and the envs count the steps.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from harness import HERE, distrl
from live import Live
from matplotlib.figure import Figure

RUN = [f"env.id={HERE / 'sleeper.py'}:Sleeper", "actors.count=1", "actors.envs_each=1"]
RUN += ["replay.warmup=100", "eval.every_steps=null", "stop.steps=null"]
LINES = {
    "free-running": ["dqn", "replay.samples_per_insert=null"],
    "16 samples per insert": ["dqn", "replay.samples_per_insert=16"],
    "ppo": ["ppo"],
}


def measure(config: list[str], counts: list[int], seconds: float) -> list[list[float]]:
    """Three rounds for each count."""
    with tempfile.TemporaryDirectory() as folder:
        steps = np.memmap(Path(folder, "steps"), np.int64, "w+", shape=max(counts))
        settings = [f"env.kwargs.counts={steps.filename}"]
        live, rates = Live(Path(folder, "run"), *config, *RUN, *settings), []
        try:
            live.wait_for(lambda summary: summary.get("updates"))
            for count in counts:
                distrl("scale", live.folder, count)
                live.wait_for(lambda _, count=count: steps[:count].min() > 100)
                rates.append([])
                for _ in range(3):
                    before, started = steps.sum(), time.monotonic()
                    time.sleep(seconds)
                    rates[-1].append((steps.sum() - before) / (time.monotonic() - started))
            assert live.summary()["restarts"] == 0
            print(
                f"{config}: {learned(live.folder):.0%} of its latest actions paid", file=sys.stderr
            )
        finally:
            live.end()
    return rates


def learned(run: Path) -> float:
    """A random policy earns the reward on a quarter of its steps."""
    metrics = pq.read_table(run / "metrics").to_pandas().groupby("name")["value"]
    score, length = (metrics.get_group(f"train/{name}")[-5:].sum() for name in ("score", "length"))
    return score / length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 2, 8, 16])
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--lines", nargs="+", choices=LINES, default=list(LINES))
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    counts, figure = arguments.counts, Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(counts, [count / counts[0] for count in counts], ":", color="gray", label="ideal")
    print("| run | actors | steps/s | range | × the first |\n|---|---|---|---|---|")
    for name in arguments.lines:
        rates = measure(LINES[name], counts, arguments.seconds)
        medians = list(map(statistics.median, rates))
        for count, median, rounds in zip(counts, medians, rates, strict=True):
            spread = f"{min(rounds):,.0f}–{max(rounds):,.0f}"
            print(f"| {name} | {count} | {median:,.0f} | {spread} | {median / medians[0]:.1f} |")
        axes.plot(counts, [median / medians[0] for median in medians], "o-", label=name)
    axes.set(xlabel="actors", ylabel="steps a second, × one actor's", xticks=counts)
    axes.legend()
    if arguments.plot:
        figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
