"""Batches, and episodes on the user's own observations."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector.utils import iterate

import distrl
from distrl.envs.vectors import batched
from distrl.errors import InputError
from distrl.policies.preprocessing import preprocessing
from tests import tiny
from tests.networks.test_heads import Dials
from tests.policies.test_onnx import Mixed, corner, seen

CASES = {
    "vector": ("dqn", {"env.id": "CartPole-v1"}, None),
    "dict": ("dqn", {"env.frame_stack": 2, "learner.lr": 0}, Mixed),
    "masked": ("dqn", {"env.id": "Taxi"}, None),
    "stacked masks": ("dqn", {"env.frame_stack": 2}, lambda: tiny.Masked("observation")),
    "continuous": ("sac", {}, corner),
    "dictionary": ("mfec", {"env.id": "CartPole-v1"}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_a_batch_gets_the_actions_of_a_loop(train, case):
    preset, settings, env = CASES[case]
    policy = distrl.load_policy(train(settings | {"stop.steps": 150}, env, preset), env=env)
    space = policy.make_env().observation_space
    if "masks" in case:
        observations, masks = [policy.make_env().reset()[0]] * 3, [None] * 3
    else:
        observations, masks = zip(*seen(policy, 10_000 if case == "vector" else 200), strict=True)
    found = policy.act_batch(
        batched(space, observations), None if masks[0] is None else np.array(masks)
    )
    np.testing.assert_allclose(found, list(map(policy.act, observations, masks)), atol=1e-4)


def test_nested_actions_come_as_a_vector_env_takes_them(train):
    policy, env = distrl.load_policy(train({"stop.steps": 9}, Dials, "ppo"), env=Dials), Dials()
    cases, masks = zip(*((env.reset(seed=i)[0], env.action_masks()) for i in range(4)), strict=True)
    found = policy.act_batch(np.array(cases), list(masks))
    space = gym.vector.utils.batch_space(env.action_space, 4)
    assert space.contains(found)
    for one, case, mask in zip(iterate(space, found), cases, masks, strict=True):
        assert gym.utils.env_checker.data_equivalence(dict(one), policy.act(case, mask))
    with pytest.raises(InputError, match="Give as many action masks"):
        policy.act_batch(np.array(cases), list(masks[:3]))


def test_a_batch_may_hold_an_ended_episode_whose_mask_allows_nothing(train):
    policy = distrl.load_policy(train({"stop.steps": 9}, lambda: tiny.Masked("info")))
    assert policy.act_batch(np.array([0, 2]), np.array([[0, 1, 0, 0], [0, 0, 0, 0]]))[0] == 1


def test_an_episode_resizes_greys_and_stacks_as_training_did(train):
    def env():
        return tiny.Noise((30, 40, 3), "uint8", longest=30)

    settings = {"env.resize": [10, 12], "env.grayscale": True, "env.frame_stack": 3}
    policy = distrl.load_policy(
        train(settings | {"stop.steps": 100, "learner.lr": 0}, env), env=env
    )
    raw, prepared = env(), policy.make_env()
    for seed in range(6):
        (mine, _), (theirs, _) = raw.reset(seed=seed), prepared.reset(seed=seed)
        episode, over = policy.new_episode(), False
        while not over:
            action = episode.act(mine, reward=0.5)
            assert action == policy.act(theirs)
            stack = np.concatenate([frame["observation"] for frame in episode._frames])
            assert (stack[:, 0] == theirs[..., 0]).all()
            (mine, _, over, *_), (theirs, *_) = raw.step(action), prepared.step(action)
    grey, resize, stack = preprocessing(policy._env, policy._codec)
    assert ("grey" in grey, "height of 10 and a width of 12" in resize, "last 3" in stack) == (
        1,
        1,
        1,
    )


def test_an_episode_takes_an_atari_screen_in_colour(train):
    policy = distrl.load_policy(train({"stop.steps": 1}, preset="pong"))
    (raw := gym.make("ALE/Pong-v5")).reset(seed=0)
    (prepared := policy.make_env()).reset(seed=0)
    screen, wanted = ([env.step(0)[0] for _ in range(5)][-1] for env in (raw, prepared))
    (episode := policy.new_episode()).act(screen)
    assert np.abs(episode._frames[-1]["observation"][0, 0].astype(int) - wanted[-1]).mean() < 3


def test_an_episode_refuses_another_shape_where_training_did_not_resize(train):
    policy = distrl.load_policy(train({"stop.steps": 9}, tiny.Catch), env=tiny.Catch)
    with pytest.raises(InputError, match=r"has shape \(40, 40, 3\)"):
        policy.new_episode().act(np.zeros((40, 40, 3), np.uint8))


def test_each_q_value_has_its_action(train):
    policy = distrl.load_policy(train({"stop.steps": 100}, Mixed), env=Mixed)
    observation, _ = policy.make_env().reset()
    assert [one.tolist() for one in policy.actions[:3]] == [[-1, 4, 0], [-1, 4, 1], [0, 4, 0]]
    assert (policy.actions[policy.q_values(observation).argmax()] == policy.act(observation)).all()
