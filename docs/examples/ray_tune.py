"""Ray Tune with ASHA. Each trial's roles join Tune's Ray, and share the trial's CPUs."""

import os
from pathlib import Path

import ray
from ray import tune

import distrl


def trial(config):
    def on_eval(event):
        tune.report({"score": event.score, "env_steps": event.env_steps})

    settings = {"env.id": "CartPole-v1", "eval.every_steps": 2048, "stop.steps": 6144}
    settings["run_dir"] = config.pop("runs") / tune.get_context().get_trial_id()
    distrl.train("ppo", settings | config, on_eval=on_eval, progress=False)


if __name__ == "__main__":
    # Tune otherwise kills a trial two seconds after it stops it, before its run is saved.
    patience = {"TUNE_FUNCTION_THREAD_TIMEOUT_S": "120", "TUNE_FORCE_TRIAL_CLEANUP_S": "120"}
    os.environ.update(patience)
    if not ray.is_initialized():
        ray.init(runtime_env={"env_vars": patience})
    results = tune.Tuner(
        tune.with_resources(trial, {"cpu": 1}),
        param_space={"learner.lr": tune.grid_search([1e-7, 2e-3]), "runs": Path("runs").resolve()},
        tune_config=tune.TuneConfig(
            metric="score",
            mode="max",
            scheduler=tune.schedulers.ASHAScheduler("env_steps", max_t=4096, grace_period=2048),
        ),
        run_config=tune.RunConfig(storage_path=str(Path("tune").resolve()), verbose=0),
    ).fit()
    print(f"the best rate is {results.get_best_result().config['learner.lr']}")
