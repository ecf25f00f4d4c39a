"""A kind of data that no role has heard of."""

from dataclasses import dataclass

import pytest
import torch

import distrl
from distrl.agent import LearnerModule, Update
from distrl.agents import Reinforce
from distrl.networks.devices import as_tensors
from distrl.replay.flow.rounds import RoundControl
from distrl.replay.kinds.kind import OnPolicy
from distrl.replay.writer import RoundWriter
from tests import tiny
from tests.support import QUICK, curve


@dataclass(frozen=True)
class PaidSteps(OnPolicy):
    """Of each round, the observations and the actions of the steps that were paid."""

    steps: int = 64

    def writer(self, layout, envs, actor, restart):
        return RoundWriter(layout, envs, actor, restart)

    def flow(self, spec):
        return RoundControl(spec, 0, self.steps)

    def batches(self, rows, learning):
        paid = (rows.owned & (rows.rewards > 0)).nonzero()[0]
        yield as_tensors(rows.observation(paid), learning.device), torch.tensor(rows.action[paid])


class Imitation(LearnerModule):
    def __init__(self, agent, policy):
        super().__init__(policy)
        self.optimizer = agent.optimizer(policy.parameters())

    def update(self, batch, progress):
        observation, action = batch
        self.optimizer.minimize(-self.policy.distribution(observation).log_prob(action).mean())
        return Update(metrics={"paid": len(action)})


class Imitator(Reinforce):
    def data(self):
        return PaidSteps()

    def make_learner(self, policy):
        return Imitation(self, policy)


@pytest.mark.parametrize("runtime", ["inline", pytest.param("ray", marks=pytest.mark.slow)])
def test_a_new_kind_is_one_class(runtime):
    settings = QUICK | {"runtime": runtime, "learner.lr": 0.02, "stop.steps": 64 * 40}
    run = distrl.train(f"{__file__}:Imitator", settings, env=tiny.three_doors, progress=False)
    assert run.summary["updates"] == 40
    assert curve(run, "learner/paid")[0] < 45 < 58 < curve(run, "learner/paid")[-1]
    assert distrl.evaluate(run, 30).mean == 1
