"""Training: from a config to a finished run."""

from pathlib import Path

import torch

from distrl.config.entries import Overrides, Source
from distrl.plan import make_plan
from distrl.policy import EnvFactory
from distrl.runs import directory, display
from distrl.runs.recorder import Callback, Recorder
from distrl.runs.run import Run
from distrl.runtime import signals


def train(
    config: Source,
    overrides: Overrides | None = None,
    *,
    env: EnvFactory | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Run:
    """Trains until a `stop` setting is reached. An interrupt saves, and returns the run.

    Args:
        config: A preset's name, or a YAML file.
        overrides: Settings on top of it, such as `{"stop.steps": 50_000}`.
        env: A class or function that makes the env, in place of `env.id`.
        callback: Called with each new summary, about once a second. `False` stops the run.
        progress: Whether to show progress.

    Raises:
        InputError: The settings or the env cannot be used.
        RunError: The run failed. Its policies so far are kept.
    """
    plan = make_plan(config, overrides or (), env)
    if plan.config.runtime == "ray":
        from distrl.runtime.ray_runtime import run
    else:
        from distrl.runtime.inline import run

    title = f"{plan.config.agent.name} on {plan.env.recipe.source.name}"
    with directory.claim(plan.config.run_dir, Path(config).stem) as path:
        shown = display.choose(path, title) if progress else display.Silent()
        with torch.random.fork_rng(devices=[]):
            recorder = Recorder(plan, path, shown, callback)
        with signals.stop_requests(recorder.request_stop):
            try:
                run(plan, recorder)
                recorder.require_score()
            except KeyboardInterrupt:
                recorder.request_stop("SIGINT")
            except BaseException as error:
                recorder.close(error)
                raise
            recorder.close()
    return Run(path)
