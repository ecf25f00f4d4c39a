"""Steps a second against the number of actors, on an env that sleeps 10 ms a step.

    .venv/bin/python scripts/bench/scaling.py --plot docs/scaling.png

Each line is one run, which `distrl scale` takes from count to count with no restart. Each actor has
one env, and the envs count the steps.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import HERE, distrl
from live import Live
from matplotlib.figure import Figure

RUN = ["dqn", f"env.id={HERE / 'sleeper.py'}:Sleeper", "actors.count=1", "actors.envs_each=1"]
RUN += ["replay.warmup=100", "eval.every_steps=null", "stop.steps=null"]
RATIOS = {"free-running": "null", "16 samples per insert": "16"}


def measure(ratio: str, counts: list[int], seconds: float) -> list[list[float]]:
    """Three rounds for each count."""
    with tempfile.TemporaryDirectory() as folder:
        steps = np.memmap(Path(folder, "steps"), np.int64, "w+", shape=max(counts))
        settings = [f"env.kwargs.counts={steps.filename}", f"replay.samples_per_insert={ratio}"]
        live, rates = Live(Path(folder, "run"), *RUN, *settings), []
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
        finally:
            live.end()
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 2, 8, 16])
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    counts, figure = arguments.counts, Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(counts, [count / counts[0] for count in counts], ":", color="gray", label="ideal")
    print("| run | actors | steps/s | range | × the first |\n|---|---|---|---|---|")
    for name, ratio in RATIOS.items():
        rates = measure(ratio, counts, arguments.seconds)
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
