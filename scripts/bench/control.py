"""Trains on a control problem of the examples, and compares its best policy with the optimum."""

import argparse
import runpy
import statistics
import tempfile
from pathlib import Path

import distrl
from distrl.config.entries import joined

EXAMPLES = Path(__file__).resolve().parents[2] / "docs/examples"


def trained(preset, settings):
    own = joined({"run_dir": tempfile.mkdtemp(dir=SCRATCH)} | settings, ARGUMENTS.overrides)
    run = distrl.train(ARGUMENTS.preset or preset, own, progress=False)
    steps, seconds = run.summary["env_steps"], run.summary["seconds"]
    return run, f"{steps:,} steps in {seconds:.0f} s"


def battery(seed):
    file = EXAMPLES / "battery.py"
    example = runpy.run_path(str(file))
    choosing, test = ([{"day": int(day)} for day in example[x]] for x in ("CHOOSING", "TEST"))
    settings = {"env.id": f"{file}:Battery", "eval.baseline": f"{file}:spare_sun"}
    run, effort = trained("control", settings | {"eval.cases": choosing, "seed": seed})
    found = distrl.evaluate(run, cases=test)
    gap = statistics.mean(map(example["foresight"], example["TEST"])) - found.baseline_score
    return (
        f"{effort}; it leads the rule by {found.gain:.3f} ± {found.gain_stderr:.3f}, "
        f"which is {found.gain / gap:.0%} of the way to foresight"
    )


def offers(seed):
    settings = {"env.id": f"{EXAMPLES}/offers.py:Offers", "env.summed_info": ["fuel"]}
    settings |= {"eval.at_most.fuel": 5, "seed": seed}
    run, effort = trained("ppo-lagrangian", settings)
    found = distrl.evaluate(run, 1000)
    return f"{effort}; {found.mean:.3f} for {found.costs['fuel']:.2f} units of fuel"


def gusts(seed):
    """The mark is a mean miss of 0.05, where doing nothing has 0.43."""
    settings = {"env.id": f"{EXAMPLES}/gusts.py:Gusts", "seed": seed, "stop.steps": 300_000}
    settings |= {"eval.metric": "miss", "eval.mode": "min", "stop.score": 0.05}
    settings |= {"eval.every_steps": 5000, "eval.episodes": 100}
    blind = [{"gymnasium.wrappers:FilterObservation": {"filter_keys": ["signal"]}}]
    ways = {"privileged": {"env.privileged": ["wind"]}, "hidden": {"env.wrappers": blind}}
    runs = {name: trained("ppo", settings | own) for name, own in ways.items()}
    return "; ".join(
        f"{name}: a miss of {run.summary['best_score']:.3f} after {effort}"
        for name, (run, effort) in runs.items()
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["battery", "offers", "gusts"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--preset")
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    ARGUMENTS = parser.parse_args()
    with tempfile.TemporaryDirectory() as SCRATCH:
        for one in ARGUMENTS.seeds:
            print(f"seed {one}: {globals()[ARGUMENTS.problem](one)}", flush=True)
