"""Actions of several elements, from the space to the distribution and back to the env."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch.distributions import Categorical, Normal

import distrl
from distrl.agents import Ppo, Reinforce
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.reading import action_codec
from distrl.errors import InputError
from distrl.networks.heads import ActionHead
from distrl.runtime.plan import make_plan
from tests import tiny
from tests.agents.making import VECTOR

MIXED = Dict(
    aim=Box(np.float32([0, -50]), np.float32([1, 10])),
    gear=Discrete(3, start=-1),
    rest=Tuple([Box(2, 3, ()), MultiDiscrete([3, 4])]),
)
SPACES = {
    "many": MultiDiscrete([11] * 8, start=range(8)),
    "table": MultiDiscrete([[2, 3], [4, 1]], dtype=np.int8),
    "flags": MultiBinary(40),
    "tuple": Tuple([Discrete(2), MultiBinary(3), Box(-2, 2, (2,), np.int32)]),
    "mixed": MIXED,
    "boxes": Dict(left=Box(0, 1, (2,)), right=Box(-3, 0, (1, 2))),
}


@pytest.mark.parametrize("name", SPACES)
def test_every_action_lies_in_its_space_and_comes_back_the_same(name):
    actions = action_codec(space := SPACES[name], Ppo.actions)
    assert Codec.from_json(Codec(VECTOR, actions).to_json()).actions == actions
    head = ActionHead(actions, 1.0)
    drawn = head(torch.randn(50, head.width), {}).sample().detach().numpy()
    rows = np.concatenate([drawn, random := actions.random(np.random.default_rng(0), 50)])
    assert all(space.contains(action) for action in actions.for_envs(rows))
    np.testing.assert_allclose(actions.encode(actions.decode(random)), random, atol=1e-6)


def test_the_elements_are_independent_and_each_obeys_its_mask():
    head = ActionHead(actions := action_codec(MIXED, Ppo.actions), 0.3)
    given = {"rest": (None, ([1, 1, 1], [0, 1, 0, 1])), "gear": [1, 0, 1]}
    mask, outputs = torch.from_numpy(actions.encode_mask(given)), torch.randn(13)
    found = head(outputs.expand(20_000, -1), {"action_mask": mask.expand(20_000, -1)})
    parts = [
        Categorical(logits=one) for one in outputs[:10].where(mask, -torch.inf).split([3, 3, 4])
    ]
    normal, drawn = Normal(outputs[10:].tanh(), 0.3), found.sample()
    log_prob = sum(part.log_prob(drawn[:, index]) for index, part in enumerate(parts))
    torch.testing.assert_close(
        found.log_prob(drawn), log_prob + normal.log_prob(drawn[:, 3:]).sum(1)
    )
    entropy = sum(part.entropy() for part in parts) + normal.entropy().sum()
    torch.testing.assert_close(found.entropy()[0], entropy)
    for index, part in enumerate(parts):
        shares = drawn[:, index].long().bincount(minlength=len(part.probs)) / len(drawn)
        torch.testing.assert_close(shares, part.probs, atol=0.015, rtol=0)
    assert found.mode()[0].tolist() == [*(part.mode for part in parts), *normal.mean]


class Dials(gym.Env):
    """One step, which pays for each dial at its highest allowed value, and for a lever near 7."""

    observation_space = Discrete(2)

    def __init__(self, dials=6, lever=True):
        self.dials = dials
        self.action_space = Dict(dials=MultiDiscrete([8] * dials, start=[1] * dials))
        if lever:
            self.action_space["lever"] = Box(0, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.case = int(self.np_random.integers(2))
        return self.case, {}

    def action_masks(self):
        self.highest = 2 + (np.arange(self.dials) + 3 * self.case) % 6
        return {"dials": tuple(np.arange(1, 9) <= most for most in self.highest)}

    def step(self, action):
        assert self.action_space.contains(action)
        assert (action["dials"] <= self.highest).all()
        miss = abs(action.get("lever", [7])[0] - 7) / 3
        return self.case, (action["dials"] == self.highest).mean() - miss, True, False, {}


@pytest.mark.parametrize("name", ["ppo", "reinforce"])
def test_it_learns_every_part_of_a_masked_action_and_resumes(train, name):
    length = {"agent.rollout_steps": 32} if name == "ppo" else {"agent.round_steps": 64}
    run = train(length | {"stop.steps": 2000, "learner.lr": 5e-3}, Dials, name)
    run = distrl.resume(run.path, {"stop.steps": 4000}, env=Dials, progress=False)
    assert distrl.evaluate(run, 8, env=Dials).mean > 0.85
    env, policy = Dials(), distrl.load_policy(run, env=Dials)
    action = policy.act(env.reset(seed=0)[0], env.action_masks())
    assert action["dials"].tolist() == env.highest.tolist()


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_mask_without_keys_is_refused_where_their_order_is_in_doubt(train, name):
    class Gunner(Dials):
        def __init__(self):
            self.action_space = Dict(move=Discrete(2), aim=Discrete(3))

        def action_masks(self):
            return np.array([1, 0, 0, 1, 1], bool)

    with pytest.raises(InputError, match=r"which flags are for which of the keys \['move', 'aim'"):
        train({"stop.steps": 10}, Gunner, name)


def test_reinforce_enumerates_what_it_can_and_ppo_never_does():
    small, large = MultiDiscrete([11] * 4), MultiDiscrete([11] * 5)
    kinds = [
        action_codec(one, agent.actions).kind
        for agent in (Reinforce, Ppo)
        for one in (small, large)
    ]
    assert kinds == ["discrete", "factored", "factored", "factored"]
    assert action_codec(Discrete(5), Ppo.actions).kind == "discrete"


def test_a_mask_over_combinations_has_them_enumerated():
    class Joint(tiny.Constant):
        action_space = MultiDiscrete([2, 3])

        def action_masks(self):
            return np.eye(2, 3)[:, ::-1]

    assert make_plan("ppo", {}, Joint).env.recipe.codec.actions.kind == "discrete"


def test_an_element_with_nothing_allowed_is_refused():
    codec = Codec(VECTOR, action_codec(MultiDiscrete([2, 3]), Ppo.actions))
    with pytest.raises(InputError, match="allows no action"):
        codec.encode_mask([0, 0, 1, 1, 1])
    with pytest.raises(InputError, match=r"has 4 entries.*5 in all"):
        codec.encode_mask([1, 1, 1, 1])


@pytest.mark.parametrize(("agent", "name"), [("dqn", "many"), ("sac", "mixed"), ("dqn", "boxes")])
def test_other_agents_point_to_ppo(agent, name):
    with pytest.raises(InputError, match="Use ppo"):
        make_plan(agent, {}, lambda: tiny.Match(Discrete(3), int, SPACES[name]))
