"""An Optuna study that prunes poor trials."""

import optuna

import distrl


def objective(trial):
    def on_eval(event):
        trial.report(event.score, event.env_steps)
        if trial.should_prune():
            raise optuna.TrialPruned

    settings = {
        "env.id": "CartPole-v1",
        "runtime": "inline",
        "learner.lr": trial.suggest_float("lr", 1e-7, 1e-2, log=True),
        "eval.every_steps": 2048,
        "eval.episodes": 4,
        "stop.steps": 6144,
    }
    run = distrl.train("ppo", settings, on_eval=on_eval, progress=False)
    trial.set_user_attr("run", str(run.path))
    return run.summary["score"]


if __name__ == "__main__":
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
    )
    study.enqueue_trial({"lr": 2e-3})
    study.optimize(objective, n_trials=4)
    print(
        f"the best trial scores {study.best_value}, and is in {study.best_trial.user_attrs['run']}"
    )
