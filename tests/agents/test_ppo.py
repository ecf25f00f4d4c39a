import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.distributions import Categorical

import distrl
from distrl.agent import Minibatch, gae
from distrl.agents import Ppo
from distrl.agents.ppo import PpoLearner
from distrl.envs.stepping.records import Outcome
from distrl.replay.queued import EpisodeRows
from distrl.replay.writer import ChunkLayout, RoundWriter
from distrl.roles.learner.capture import capture
from tests import tiny
from tests.agents.making import builder_of, shake, trained_by
from tests.support import curve

SHORT = {"agent.rollout_steps": 16, "learner.batch_size": 32}


def test_vtrace_stops_at_a_truncation_and_at_a_termination():
    reward, discount, value, next_value, continues, ratio = torch.tensor(
        [[1, 1, 1], [0.5, 0.5, 0], [1, 1, 100], [1, 4, 77], [1, 0, 0], [0.5, 2, 1]]
    )
    advantage = gae(reward, discount, value, next_value, continues.bool(), 1, ratio)
    assert advantage.tolist() == [0.75, 2, -99]
    assert (value + advantage).tolist() == [1.75, 3, 1]


@pytest.mark.parametrize("steps", [1, 2, 37, 64])
def test_vtrace_follows_the_recursion_of_its_paper(steps):
    reward, discount, value, after, ratio = torch.rand(5, steps, dtype=torch.float64)
    continues, ratio, targets = torch.rand(steps) < 0.95, 2 * ratio, []
    after[:-1] = value[1:].where(continues[:-1], after[:-1])
    for t in reversed(range(steps)):
        rho, following = min(1, ratio[t]), targets[0] if targets and continues[t] else after[t]
        delta = rho * (reward[t] + discount[t] * after[t] - value[t])
        targets.insert(0, value[t] + delta + discount[t] * 0.9 * rho * (following - after[t]))
    found = value + gae(reward, discount, value, after, continues, 0.9, ratio)
    torch.testing.assert_close(found, torch.stack(targets))


def played(builder, model):
    """Two envs for six calls. One terminates at its second step, and one truncates at its third."""
    writer, behaviour = (
        RoundWriter(ChunkLayout(1), 2, 0),
        builder.behaviour(model, 2, np.random.default_rng(0)),
    )
    frames, steps = np.random.default_rng(0).normal(size=(7, 2, 5)).astype("f"), [[], []]
    for t in range(6):
        action, columns = behaviour.act({"observation": frames[t][:, None]}, np.zeros(2, bool))
        stepped, reward = np.array([t != 2, t != 3]), np.array([t + 1.0, -t])
        ends, cuts = np.array([t == 1, False]), np.array([False, t == 2])
        outcome = Outcome(stepped, reward * stepped, ends, cuts, ends & False, [])
        writer.append({"observation": frames[t]}, action, columns, outcome)
        for env in stepped.nonzero()[0]:
            steps[env].append(
                (
                    frames[t, env],
                    action[env],
                    reward[env],
                    frames[t + 1, env],
                    ends[env],
                    cuts[env] or t == 5,
                )
            )
    rows = EpisodeRows(writer.take({"observation": frames[6]}), builder.rule, 1)
    return rows, [*steps[0], *steps[1]]


@pytest.mark.parametrize("lag", [0, 1])
def test_on_its_own_steps_the_updates_are_those_of_plain_ppo_with_gae(lag):
    settings = {"gamma": 0.9, "gae_lambda": 0.8, "clip": 0.02, "entropy_bonus": 0.05}
    learner = {"batch_size": 10, "lr": 0.01, "max_grad_norm": 0.5, "optimizer_epsilon": 1e-3}
    builder = builder_of(
        Ppo, learner=learner, normalize_values=False, epochs=3, max_lag_rounds=lag, **settings
    )
    model, trainer = trained_by(builder)
    shake(model.module, 0.3)
    plain, (rows, steps) = copy.deepcopy(model.module), played(builder, model)
    for batch in trainer.batches(rows, 0):
        trainer.update(batch, 0)

    seen, action, reward, after, ends, cuts = (
        torch.tensor(np.array(one)) for one in zip(*steps, strict=True)
    )
    with torch.no_grad():
        value, next_value = plain.critic(seen).view(-1), plain.critic(after).view(-1)
        old = Categorical(logits=plain.actor(seen)[0]).log_prob(action)
    advantage, gae = torch.zeros(10), 0
    for t in reversed(range(10)):
        delta = reward[t] + 0.9 * next_value[t] * ~ends[t] - value[t]
        advantage[t] = gae = delta + 0.9 * 0.8 * gae * ~(ends[t] | cuts[t])
    returns, advantage = (
        value + advantage,
        (advantage - advantage.mean()) / advantage.std(correction=0),
    )
    adam = torch.optim.Adam(plain.parameters(), 0.01, eps=1e-3)
    for _ in range(3):
        actions = Categorical(logits=plain.actor(seen)[0])
        ratio = (actions.log_prob(action) - old).exp()
        loss = -torch.min(ratio * advantage, ratio.clamp(0.98, 1.02) * advantage).mean()
        loss += 0.25 * (plain.critic(seen).view(-1) - returns).square().mean()
        adam.zero_grad()
        (loss - 0.05 * actions.entropy().mean()).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        adam.step()
    assert ((ratio - 1).abs() > 0.02).any()
    torch.testing.assert_close(
        list(model.module.parameters()), list(plain.parameters()), atol=1e-5, rtol=1e-4
    )


def test_new_statistics_of_the_returns_change_no_value():
    model, trainer = trained_by(builder_of(Ppo))
    shake(policy := model.module, 0.3)
    before = policy.value(seen := {"observation": torch.randn(9, 1, 5)})
    with torch.no_grad():
        trainer.module._follow_returns(torch.tensor([10.0, 30.0]), torch.zeros(2))
        assert (policy.value_mean, policy.value_std) == (20, 10)
        trainer.module._follow_returns(torch.tensor([30.0, 50.0]), torch.zeros(2))
        assert (policy.value_mean, policy.value_std**2) == pytest.approx((30, 200))
    torch.testing.assert_close(policy.value(seen), before, atol=1e-4, rtol=0)


def test_its_replayed_updates_equal_eager_ones(device):
    outcomes, falling = [], {"start": 0.2, "end": 0.01, "steps": 10}
    for replays in (False, True):
        builder = builder_of(Ppo, learner={"batch_size": 5}, clip=falling, entropy_bonus=falling)
        model, trainer = trained_by(builder, for_graph=True, device=device)
        for env_steps in range(0, 10, 3):
            for batch in trainer.batches(played(builder, model)[0], env_steps):
                if replays and not trainer.progress.updates:
                    capture(model, trainer, batch, env_steps)
                trainer.update(batch, env_steps)
        outcomes.append([model.state_dict(), trainer.metrics()])
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)


@pytest.mark.parametrize("stack", [1, 3])
def test_each_step_is_learned_from_in_the_round_that_played_it(train, stack):
    rounds = []

    class Spy(PpoLearner):
        def prepare(self, rollouts, progress):
            now, then = rollouts.values(lambda seen: seen["observation"][:, -1])
            assert (then - now).unique(dim=0).tolist() == [[0, 0, 1]]
            assert rollouts.continues[:-1].tolist() == (then[:-1] == now[1:]).all(1).tolist()
            acted = rollouts.extras["log_prob"]
            torch.testing.assert_close(rollouts.map(self.policy.log_prob), acted)
            rounds.append(now)
            return super().prepare(rollouts, progress)

        def update(self, batch, progress):
            assert isinstance(batch, Minibatch)
            assert batch.observation["observation"].shape == (32, stack, 3)
            return super().update(batch, progress)

    class Spied(Ppo):
        def make_learner(self, policy):
            return Spy(self, policy)

    settings = SHORT | {"agent.max_lag_rounds": 0, "agent.epochs": 3, "stop.steps": 400}
    run = train(settings | {"env.frame_stack": stack}, tiny.Counter, "ppo", agent=Spied)
    assert (
        len(torch.cat(rounds).unique(dim=0)) == len(torch.cat(rounds)) == run.summary["env_steps"]
    )
    assert run.summary["updates"] == len(rounds) * 3 * 2
    assert set(curve(run, "actors/policy_lag")) == {0}


@pytest.mark.parametrize(("ending", "value"), [("truncated", 5), ("terminated", 1)])
def test_a_truncated_episode_goes_on_with_its_last_value(train, ending, value):
    settings = SHORT | {"agent.gamma": 0.8, "stop.steps": 2500}
    run = train(settings, env := lambda: tiny.Constant(ending, length=1), "ppo")
    assert distrl.load_policy(run, env=env).value(np.ones(3)) == pytest.approx(value, rel=0.03)


def test_an_env_that_never_ends_an_episode_is_not_cut(train):
    run = train(
        SHORT | {"env.cutoff_steps": 5, "stop.steps": 300}, lambda: tiny.Counter([[-1]]), "ppo"
    )
    assert run.summary["episodes"] == 0 < run.summary["updates"]


class Uneven(gym.Wrapper):
    def __init__(self, actor_index):
        super().__init__(tiny.Faulty(seconds=0.1 if actor_index == 1 else 0.001))


@pytest.mark.slow
def test_on_ray_the_lag_is_bounded_and_a_slow_actor_holds_nobody_up(train):
    settings = SHORT | {"runtime": "ray", "agent.max_lag_rounds": 1, "agent.epochs": 2}
    settings |= {"actors.count": 2, "actors.envs_each": 2, "stop.steps": 20_000}
    run = train(settings | {"env.id": f"{__file__}:Uneven", "stop.seconds": 100}, preset="ppo")
    # Waiting for the slow actor's half of the steps would take 1,000 seconds.
    assert run.summary["stop_reason"] == "stop.steps"
    assert 0 < max(curve(run, "actors/policy_lag")) <= 2 * 3
