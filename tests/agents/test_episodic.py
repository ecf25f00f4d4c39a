"""MFEC and NEC."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import distrl
from distrl import machine
from distrl.agent import Batch
from distrl.agent.episodic import best_action, hashes_of
from distrl.agents import Mfec, Nec
from distrl.agents.mfec import highest_return
from distrl.errors import InputError
from distrl.networks.devices import CPU, as_tensors
from distrl.networks.dictionary.writer import Visits
from distrl.registry import read_config
from distrl.roles.weights import LocalStore, WeightsReceiver
from distrl.runtime.dry_run import dry_run
from distrl.runtime.plan import make_plan, plan_for
from tests import tiny
from tests.support import QUICK, curve, run_inline

BOTH = pytest.mark.parametrize("name", ["mfec", "nec"])
LAKE = {"env.id": "FrozenLake-v1", "env.kwargs": {"is_slippery": False}}


def start_value(run, env):
    policy = distrl.load_policy(run.path, env=env)
    return policy.value(policy.make_env().reset()[0])


def nec_with_entries(count=12, **settings):
    settings = {"agent.key_size": 3, "agent.neighbors": 4, "agent.delta": 0.05} | settings
    plan, rng = make_plan("nec", QUICK | settings, tiny.Noise), np.random.default_rng(0)
    model = plan.agent.model()
    for writer in plan.agent.trainer(model).module.writers:
        keys = rng.standard_normal((count, 3), np.float32)
        writer.write(Visits(keys, np.arange(count), rng.normal(size=count)), highest_return, False)
    seen = {"observation": torch.randn(6, 1, 3)}
    batch = Batch(seen, seen, torch.arange(6) % 2, torch.randn(6), torch.zeros(6), torch.rand(6))
    return model, plan.agent.trainer(model), batch


def test_necs_gradient_matches_finite_differences_and_touches_only_neighbours():
    # With so large an epsilon, RMSprop is plain descent at a rate of 0.01.
    plain = {"learner.optimizer_epsilon": 1e8, "learner.lr": 100, "learner.max_grad_norm": None}
    model, trainer, batch = nec_with_entries(40, **plain)
    network = copy.deepcopy(model.module.network)
    network.double().encoder.inputs[0].forward = lambda values: values.flatten(1).double()

    def entries():
        return [
            [column.rows().astype(float) for column in (one.keys, one.values)]
            for one in model.module.dictionaries
        ]

    before, used = entries(), set()

    def loss():
        total, queries = 0.0, network.forward(batch.observation).detach().numpy()
        for query, action, aim, weight in zip(queries, *batch[2:4], batch.importance, strict=True):
            keys, values = before[action]
            distances = ((keys - query) ** 2).sum(axis=1)
            near = distances.argsort()[:4]
            used.update((int(action), slot) for slot in near)
            q = np.average(values[near], weights=1 / (distances[near] + 0.05))
            total += float(weight) * (q - float(aim)) ** 2 / 2 / 6
        return total

    def gradients(array):
        found = np.zeros(array.shape)
        for place in np.ndindex(array.shape):
            for sign in (1, -1):
                array[place] += sign * 1e-6
                found[place] += sign * loss() / 2e-6
                array[place] -= sign * 1e-6
        return found

    trainer.update(batch, 0)
    assert trainer.metrics()["loss"] == pytest.approx(loss(), rel=1e-4)
    for action, (old, new) in enumerate(zip(before, entries(), strict=True)):
        for was, now in zip(old, new, strict=True):
            np.testing.assert_allclose((was - now) / 0.01, gradients(was), atol=5e-5)
        assert {(action, slot) for slot in (old[1] != new[1]).nonzero()[0]} == {
            pair for pair in used if pair[0] == action
        }
    expected = gradients(network.layers[0].weight.detach().numpy())
    assert np.abs(expected).max() > 1e-3
    gradient = trainer.module.optimizer.gradients[model.module.network.layers[0].weight]
    np.testing.assert_allclose(gradient, expected, atol=1e-5)


def test_nec_holds_its_changes_back_until_there_are_enough():
    model, trainer, batch = nec_with_entries(40)
    due = []
    for _ in range(30):
        trainer.update(batch, 0)
        due.append(model.module.should_publish())
    assert (due[0], due[-1]) == (False, True)


def test_ties_break_evenly_and_only_among_the_best():
    q = np.tile([1.0, 0.0, 1.0, -np.inf, 1.0], (300, 1))
    assert np.bincount(best_action(q, np.arange(300) - 150)).tolist() == [100, 0, 100, 0, 100]


def test_equal_observations_have_one_hash_whatever_their_layout():
    images = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    hashes = hashes_of([images, np.zeros((2, 1))])
    assert hashes[0] != hashes[1]
    assert (hashes_of([np.asfortranarray(images), -np.zeros((2, 1))]) == hashes).all()


@BOTH
def test_an_action_with_no_entry_is_tried_first(name):
    model = (agent := make_plan(name, QUICK, tiny.Noise).agent).model()
    seen = {"observation": np.ones((5, 1, 3), np.float32)}
    keys, hashes, _ = model.module.look_up(as_tensors(seen, CPU))
    assert model.values(seen).tolist() == [0] * 5
    agent.trainer(model).module.writers[0].write(
        Visits(keys, hashes, np.full(5, 99.0)), highest_return, False
    )
    assert (model.greedy(seen).tolist(), model.values(seen).tolist()) == ([1] * 5, [99] * 5)


def test_mfec_keeps_the_discounted_return_and_does_not_clip_it(train):
    def env():
        paid = tiny.Constant("terminated", 3)
        paid.reward = lambda _: 10.0
        return paid

    run = train({"agent.gamma": 0.5, "stop.steps": 300}, env, "mfec")
    assert start_value(run, env) == 17.5
    assert curve(run, "learner/entries")[-1] == 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "more"), [("mfec", {}), ("nec", {"agent.n_step": 2})])
def test_truncation_bootstraps_from_max_q(train, name, more):
    run = train({"agent.gamma": 0.9, "stop.steps": 12_000} | more, tiny.Constant, name)
    assert start_value(run, tiny.Constant) == pytest.approx(10, abs=0.1)


@BOTH
def test_an_env_with_no_end_is_cut_into_episodes(train, name):
    run = train({"env.cutoff_steps": 20, "stop.steps": 400}, lambda: tiny.Constant(length=0), name)
    assert set(curve(run, "train/length")) == {20}


@BOTH
def test_masks_are_obeyed(train, name):
    def env():
        return tiny.Masked("info")

    assert distrl.evaluate(train({"stop.steps": 600}, env, name), 3, env=env).mean == 3


@pytest.mark.parametrize(("width", "key_size"), [(10, 10), (200, 64)])
def test_mfec_projects_only_what_is_larger_than_a_key(tmp_path, width, key_size):
    system = run_inline(
        tmp_path, {"actors.count": 2, "stop.steps": 300}, lambda: tiny.Noise((width,)), "mfec"
    )
    seen = {"observation": np.random.default_rng(0).normal(size=(50, 1, width)).astype("f")}
    keys = system.learner.model.module.look_up(as_tensors(seen, CPU))[0]
    assert keys.shape == (50, key_size)
    assert (keys**2).sum() == pytest.approx((seen["observation"] ** 2).sum(), rel=0.1)
    for actor in system.actors:
        np.testing.assert_array_equal(
            actor.behaviour.model.module.look_up(as_tensors(seen, CPU))[0], keys
        )


@BOTH
def test_a_saved_policy_and_a_late_actor_act_as_the_learner_does(tmp_path, name):
    settings = {"agent.exact_entries": 64, "agent.capacity": 500, "agent.neighbors": 5}
    system = run_inline(tmp_path, settings | {"stop.steps": 2000}, tiny.Noise, name)
    model = system.learner.model
    assert model.module.entries == 1000
    assert all(one.segments for one in model.module.dictionaries)
    late = make_plan(name, QUICK | settings, tiny.Noise).agent.model()
    WeightsReceiver(late.receive, LocalStore()).follow(system.coordinator.status().latest)
    policy = distrl.load_policy(tmp_path, last=True)
    for observation in np.random.default_rng(0).uniform(0, 255, (50, 3)).astype("f"):
        seen = {"observation": observation[None, None]}
        np.testing.assert_allclose(policy.q_values(observation), model.q_values(seen)[0], rtol=1e-5)
        np.testing.assert_allclose(late.q_values(seen), model.q_values(seen), rtol=1e-5)
        assert policy.act(observation) == model.greedy(seen)[0]


def test_the_dictionaries_are_in_the_estimate_of_memory(monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 2**30)

    def env():
        return tiny.Match(Box(0, 1, (100,)), lambda _: np.zeros(100))

    assert make_plan("mfec", QUICK, env).dictionary_bytes == 1500 * (6 * 64 + 20)
    with pytest.raises(InputError, match=r"dictionaries need about 4.5 GiB.*agent.capacity"):
        make_plan("mfec", QUICK | {"stop.steps": None}, env)


@BOTH
def test_values_are_in_the_envs_units_whatever_the_reward_scale(name):
    assert not make_plan(name, QUICK, tiny.Noise).agent.model().is_scaled


@BOTH
def test_a_subclass_passes_the_check_and_its_buffers_are_saved(name):
    class Own(base := {"mfec": Mfec, "nec": Nec}[name]):
        def make_learner(self, policy):
            (learner := base.make_learner(self, policy)).register_buffer("count", torch.zeros(()))
            return learner

    dry_run(plan := plan_for(read_config(name, QUICK, Own), tiny.Noise, Own))
    first, second = (plan.agent.trainer(plan.agent.model()) for _ in range(2))
    first.module.count += 7
    second.load_state_dict(first.state_dict())
    assert second.module.count == 7


@pytest.mark.slow
def test_mfec_finds_the_shortest_path_on_ray():
    run = distrl.train("mfec", LAKE | {"stop.steps": 40_000, "actors.count": 2}, progress=False)
    result = distrl.evaluate(run, 1, last=True)
    assert (result.returns, result.lengths) == ([1], [6])
    assert "replay" not in {process["role"] for process in run.summary["processes"]}
