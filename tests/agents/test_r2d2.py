from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.vector import AutoresetMode
from torch.utils._pytree import tree_leaves

import distrl
from distrl.agent import Update
from distrl.agents import R2d2
from distrl.agents.r2d2 import (
    RecurrentLearner,
    RecurrentPolicy,
    mixed_priority,
    rescaled,
    unrescaled,
)
from distrl.errors import InputError
from distrl.policies.onnx_graph import export_onnx
from distrl.roles.learner import rehearsal
from distrl.roles.learner.capture import capture
from distrl.runtime.dry_run import dry_run
from distrl.runtime.plan import make_plan
from distrl.storage.transitions.export import export_replay
from docs.examples.memory import Cue
from tests import tiny
from tests.agents.making import trained_by
from tests.envs.test_vectors import Steps, vector_of
from tests.support import QUICK, run_inline

SHORT = {"agent.sequence_steps": 6, "agent.burn_in_steps": 2, "agent.n_step": 2}
SHORT |= {"agent.lstm_size": 16, "learner.batch_size": 8}


def test_rescaling_has_its_closed_form_and_comes_back_in_float32():
    assert rescaled(torch.tensor([-8.0, 0, 3])).tolist() == pytest.approx([-2.008, 0, 1.003])
    near, far = torch.linspace(-1, 1, 2001), torch.tensor([-1e5, 1e3])
    assert (unrescaled(rescaled(near)) - near).abs().max() < 2e-6
    torch.testing.assert_close(unrescaled(rescaled(far)), far, rtol=1e-5, atol=0)


def test_a_priority_mixes_the_largest_and_the_mean_error_of_the_real_steps():
    error, counts = torch.tensor([[1.0, -3, 0], [0, 0, 0]]), torch.tensor([[1, 1, 0], [0, 0, 0]])
    assert mixed_priority(error, counts.bool(), 0.9).tolist() == pytest.approx([2.9, 0])


def test_its_lstm_is_torchs():
    plan = make_plan("r2d2", QUICK | SHORT, tiny.Noise)
    policy, cell = plan.agent.model().module, torch.nn.LSTMCell(64, 16, bias=False)
    order = torch.arange(64).view(4, 16)[[0, 1, 3, 2]].view(-1)
    cell.load_state_dict({"weight_ih": torch.eye(64)[order], "weight_hh": policy.loop.T[order]})
    inputs, state = torch.randn(3, 64), tuple(torch.randn(2, 3, 16))
    torch.testing.assert_close(policy.step(inputs, *state), cell(inputs, state))


class Recording(RecurrentPolicy):
    def forward(self, observation, state, explore):
        step = super().forward(observation, state, explore)
        return step._replace(extras={"q": self.q(step.state["hidden"])})


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (tiny.Noise, {}),
        (tiny.Noise, {"env.frame_stack": 3, "replay.shards": 2, "agent.burn_in_steps": 0}),
        (lambda: tiny.Noise(longest=99), {"replay.storage": "disk", "replay.capacity": 500}),
        (tiny.Noise, {"learner.device_cache": True, "env.frame_stack": 2, "replay.capacity": 300}),
        (vector_of(Steps, AutoresetMode.SAME_STEP), {}),
    ],
)
def test_a_replayed_sequence_gives_the_learner_the_actors_own_q(train, env, settings):
    gaps = []

    class Comparing(RecurrentLearner):
        def update(self, batch, progress):
            burn_in = self.agent.settings.burn_in_steps
            gap = self.policy.unroll(batch, burn_in) - batch.extras["q"][:, burn_in:]
            gaps.append(gap[batch.stepped[:, burn_in:]].abs().max().item())
            return Update(torch.rand(8))

    class Frozen(R2d2):
        def make_policy(self):
            return Recording(self)

        def make_learner(self, policy):
            return Comparing(self, policy)

    given = SHORT | {"network.normalize": False, "stop.steps": 1200} | settings
    distrl.resume(
        train(given, env, "r2d2", agent=Frozen).path,
        {"stop.steps": 1800},
        env=env,
        agent=Frozen,
        progress=False,
    )
    assert len(gaps) > 100
    assert max(gaps) < 1e-5


def test_sequences_overlap_by_half_span_episodes_and_hold_their_returns(tmp_path):
    settings = SHORT | {"agent.gamma": 0.5, "actors.envs_total": 1, "stop.steps": 300}
    env = lambda: tiny.Counter([[4]])  # noqa: E731
    shard = run_inline(tmp_path, settings, env, "r2d2").shards[0]
    sample = shard.sample(5000)
    _, episode, step = sample.frames["observation"][0, :, :, 0].transpose(2, 0, 1)
    row, fields = 5 * episode + step, sample.fields
    assert (np.diff(row) == 1).all()
    assert set(np.diff(np.unique(row[:, 0]))) <= {3, 4}
    assert shard.size == 300
    assert (fields["stepped"] == (step < 4))[:, :8].all()
    assert (fields["first"] == (step == 0))[:, 1:].all()
    assert (fields["last_reward"] == (step > 0)).all()
    expected = np.array([[1.5, 0.25, 2], [1.5, 0.25, 2], [1.5, 0, 2], [1, 0, 1], [0, 1, 0]])
    found = np.stack([fields["reward"], fields["discount"], fields["next_step"] - np.arange(10)], 2)
    assert (found == expected[step.astype(int)])[:, :8].all()


def test_its_replayed_updates_equal_eager_ones(device):
    plan, outcomes = make_plan("r2d2", QUICK | SHORT, tiny.Noise), []
    dry_run(plan)
    chunk = rehearsal.played(
        plan.agent, rehearsal.behaviour_of(plan.agent, plan.agent.model()), plan.env.frames
    )
    batch = rehearsal.batch_from(chunk, plan.agent, torch.device(device))
    for replays in (False, True):
        model, trainer = trained_by(plan.agent, for_graph=True, device=device)
        if replays:
            capture(model, trainer, batch, 0)
        errors = [
            trainer.update(batch._replace(reward=batch.reward * i), i).cpu() for i in range(5)
        ]
        outcomes.append([errors, tree_leaves(model.state_dict())])
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)


@pytest.mark.slow
def test_it_recalls_a_cue_in_evaluation_in_an_episode_and_in_onnx(train):
    settings = SHORT | {"agent.epsilon": 0.3, "stop.steps": 3000, "agent.gamma": 0.8}
    run = train(settings | {"replay.samples_per_insert": 12}, env := lambda: Cue(3), "r2d2")
    assert distrl.evaluate(run, 20, env=env).mean == 1
    assert export_replay(run.path, Path("steps.parquet"), print) == run.summary["env_steps"]
    policy = distrl.load_policy(run, env=env)
    with pytest.raises(InputError, match="new_episode"):
        policy.act(0)
    export_onnx(policy, Path("a.onnx"))
    assert "state.last_reward" in Path("a.preprocessing.txt").read_text()
    session = onnxruntime.InferenceSession("a.onnx")
    state = {one.name: np.zeros([2, *one.shape[1:]], "f") for one in session.get_inputs()[1:]}
    episodes = policy.new_episode(), policy.new_episode()
    for seen in ([0, 1], [2, 2], [2, 2], [3, 3]):
        actions, *after = session.run(None, {"observation": np.array(seen)} | state)
        state = dict(zip(state, after, strict=True))
        assert actions.tolist() == [
            one.act(mine, 0.0) for one, mine in zip(episodes, seen, strict=True)
        ]
    assert actions.tolist() == [0, 1]


def test_a_replay_too_small_for_its_sequences_is_refused():
    with pytest.raises(InputError, match="each shard needs room for two"):
        make_plan("r2d2", QUICK | {"replay.capacity": 70}, tiny.Noise)


def test_a_policy_that_reads_the_reward_asks_for_it_from_the_second_step(train):
    episode = distrl.load_policy(train(SHORT | {"stop.steps": 8}, tiny.Noise, "r2d2")).new_episode()
    episode.act([1, 2, 3])
    with pytest.raises(InputError, match=r"episode\.act\(observation, reward=reward\)"):
        episode.act([1, 2, 3])
