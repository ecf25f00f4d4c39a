import numpy as np
import pytest
import torch

import distrl
from distrl.errors import RunError
from tests import tiny
from tests.support import curve, run_inline


def test_the_target_is_copied_after_exactly_its_period(tmp_path):
    copies = []

    def watch(system):
        trainer, update = system.learner.trainer, system.learner.trainer.update

        def watched(*arguments):
            error = update(*arguments)
            pairs = zip(
                trainer.module.policy.parameters(), trainer.module.target.parameters(), strict=True
            )
            copies.append(all(torch.equal(*pair) for pair in pairs))
            return error

        trainer.update = watched

    settings = {"agent.target_every_updates": 7, "learner.batches_per_call": 5}
    run_inline(tmp_path, settings, tiny.Noise, before=watch)
    assert len(copies) > 300
    assert (np.flatnonzero(copies) + 1).tolist() == list(range(7, len(copies) + 1, 7))


@pytest.mark.parametrize("shards", [1, 3])
def test_priorities_come_to_follow_what_cannot_be_learned(tmp_path, shards):
    class Lottery(tiny.Match):
        def step(self, action):
            reward = self.np_random.choice([-1.0, 1.0]) * (self.case == 0)
            return self.case, reward, True, False, {}

    def make():
        return Lottery(tiny.spaces.Discrete(3), int)

    settings = {"replay.shards": shards, "replay.alpha": 1, "replay.beta": 1, "stop.steps": 3000}
    for shard in run_inline(tmp_path, settings, make).shards:
        assert np.mean(shard.sample(1000).frames["observation"][0] == 0) > 0.75


def test_beta_follows_its_schedule(tmp_path):
    smallest = []

    def watch(system):
        fetch = system.learner.loader.fetch

        def watched(job):
            prefetched = fetch(job)
            smallest.append((job.progress, float(next(iter(prefetched.drawn)).importance.min())))
            return prefetched

        system.learner.loader.fetch = watched

    run_inline(
        tmp_path,
        {"replay.beta": {"start": 1, "end": 0, "steps": 700}, "agent.reward_scale": 1},
        tiny.Noise,
        before=watch,
    )
    assert all((weight == 1) == (steps >= 700) for steps, weight in smallest)
    assert smallest[0][0] < 700 < smallest[-1][0]


def test_a_diverging_learner_stops_the_run_and_the_saved_policy_stays_finite(train, tmp_path):
    with pytest.raises(RunError, match=r"no longer finite.*learner\.lr"):
        train({"learner.lr": 1e30, "network.layer_norm": False, "run_dir": "run"}, tiny.Noise)
    assert distrl.load_run("run").summary["status"] == "failed"
    assert np.isfinite(distrl.load_policy("run", last=True).value(np.ones(3)))


def test_loss_value_gradient_norm_and_policy_lag_are_logged(train):
    run = train(env=tiny.Noise)
    for name in ("learner/loss", "learner/value", "learner/gradient_norm"):
        assert curve(run, name)[-1] > 0
    assert set(curve(run, "actors/policy_lag")) == {0}
