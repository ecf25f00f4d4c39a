"""Ray Tune with ASHA. Each trial's roles join Tune's Ray, and share the trial's CPUs."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from ray import tune

import distrl


class Trial(tune.Trainable):
    """Tune kills a function that it has stopped, but it lets a class finish its `cleanup`."""

    def setup(self, config):
        settings = {"env.id": "CartPole-v1", "eval.every_steps": 2048, "stop.steps": None}
        settings |= {"learner.lr": config["lr"], "run_dir": config["runs"] / self.trial_id}
        self.events, self.is_wanted = SimpleQueue(), True
        self.run = ThreadPoolExecutor().submit(
            distrl.train, "ppo", settings, on_eval=self.on_eval, progress=False
        )
        self.run.add_done_callback(lambda _: self.events.put(None))

    def on_eval(self, event):
        self.events.put(event)
        return self.is_wanted

    def step(self):
        if (event := self.events.get()) is None:
            raise self.run.exception()
        return {"score": event.score, "env_steps": event.env_steps}

    def cleanup(self):
        self.is_wanted = False
        self.run.result()


if __name__ == "__main__":
    results = tune.Tuner(
        tune.with_resources(Trial, {"cpu": 1}),
        param_space={"lr": tune.grid_search([1e-7, 2e-3]), "runs": Path("runs").resolve()},
        tune_config=tune.TuneConfig(
            metric="score",
            mode="max",
            scheduler=tune.schedulers.ASHAScheduler("env_steps", max_t=6144, grace_period=2048),
        ),
        run_config=tune.RunConfig(
            storage_path=str(Path("tune").resolve()),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()
    print(f"the best rate is {results.get_best_result().config['lr']}")
