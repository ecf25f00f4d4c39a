"""onnxruntime against `policy.act`, on observations of the env."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import distrl
from distrl.policies.onnx_graph import export_onnx
from tests import tiny
from tests.support import ROOT, TINY, distrl_command

MIXED = spaces.Dict(
    place=spaces.Tuple([spaces.Discrete(5, start=10), spaces.Box(0, 5000, (2,), np.float64)]),
    picture=spaces.Box(0, 255, (9, 9, 3), np.uint8),
    action=spaces.MultiBinary(3),
)


class Mixed(tiny.Noise):
    action_space = spaces.MultiDiscrete([3, 1, 2], start=[-1, 4, 0])

    def __init__(self):
        self.observation_space, self.longest = MIXED, 9
        MIXED.seed(0)

    def observe(self):
        return MIXED.sample()


class Hybrid(tiny.Noise):
    action_space = spaces.Tuple([spaces.Box(3, 5, (2,)), spaces.Discrete(4, start=2)])


def corner():
    return tiny.Bowl(low=(0, -5), high=(1, 20))


CASES = {
    "vector": ("dqn", {"env.id": "CartPole-v1"}, None),
    "dict": ("dqn", {"env.frame_stack": 2, "learner.lr": 0}, Mixed),
    "masked": ("dqn", {"env.id": "Taxi"}, None),
    "image": ("pong", {"env.frame_stack": 4, "env.grayscale": True}, tiny.Catch),
    "continuous": ("naf", {"env.id": "Pendulum-v1", "agent.body": "d2rl"}, None),
    "masked policy": ("reinforce", {"env.id": "Taxi", "agent.baseline": True}, None),
    "iqn": ("iqn", {"env.id": "Taxi", "agent.noisy": True}, None),
    "sac": ("sac", {"env.id": "Pendulum-v1"}, None),
    "xqc": ("xqc", {"env.id": "Pendulum-v1"}, None),
    "factored": ("ppo", {"agent.rollout_steps": 16, "learner.lr": 0.01}, Mixed),
    "hybrid": ("ppo", {"agent.rollout_steps": 16, "learner.lr": 0.01}, Hybrid),
    "continuous policy": ("reinforce", {"agent.round_steps": 100}, corner),
}


def seen(policy, count=1000):
    env, over = policy.make_env(), True
    env.action_space.seed(0)
    for number in range(count):
        if over:
            observation, info = env.reset(seed=number)
        yield observation, info.get("action_mask")
        observation, _, terminated, truncated, info = env.step(env.action_space.sample())
        over = terminated or truncated


def by_name(observation, name=""):
    if not isinstance(observation, dict | tuple):
        return {name[1:] if name and name != ".action" else f"observation{name}": observation}
    pairs = observation.items() if isinstance(observation, dict) else enumerate(observation)
    return {k: v for key, one in pairs for k, v in by_name(one, f"{name}.{key}").items()}


@pytest.mark.slow
@pytest.mark.xdist_group("onnx")
@pytest.mark.parametrize("case", CASES)
def test_onnxruntime_acts_as_the_policy_does(train, case):
    preset, settings, env = CASES[case]
    policy = distrl.load_policy(train(settings | {"stop.steps": 300}, env, preset), env=env)
    if case == "image":  # So few steps leave one action the best everywhere.
        q = np.mean([policy.q_values(observation) for observation, _ in seen(policy, 50)], axis=0)
        list(policy._model.module.parameters())[-1].data[-3:] -= torch.tensor(q)
    ports = export_onnx(policy, Path("out/policy.onnx"))
    steps = ["policy.preprocessing.txt"] * (case in ("dict", "image"))
    assert sorted(file.name for file in Path("out").iterdir()) == ["policy.onnx", *steps]
    assert str(ROOT).encode() not in Path("out/policy.onnx").read_bytes()
    rows, expected = [], []
    for observation, mask in seen(policy):
        rows.append(by_name(observation) | ({} if mask is None else {"action_mask": mask}))
        action = policy.act(observation, mask)
        expected.append(np.hstack(action) if isinstance(action, tuple) else action)
    inputs = {
        name: np.array([row[name] for row in rows], ports[name].split()[0]) for name in rows[0]
    }
    session = onnxruntime.InferenceSession("out/policy.onnx")
    (actions,) = session.run(["action"], inputs)
    assert actions.dtype == (policy.make_env().action_space.dtype or np.float32)
    np.testing.assert_allclose(actions, expected, atol=1e-5)
    (first,) = session.run(None, {name: values[:1] for name, values in inputs.items()})
    np.testing.assert_allclose(first, expected[:1], atol=1e-5)
    assert len(np.unique(actions, axis=0)) > 1


@pytest.mark.parametrize("preset", ["mfec", "nec"])
def test_dictionaries_are_refused_with_the_reason(train, preset):
    policy = distrl.load_policy(train({"env.id": "CartPole-v1", "stop.steps": 50}, None, preset))
    with pytest.raises(distrl.InputError, match="approximate search"):
        export_onnx(policy, Path("policy.onnx"))


@pytest.mark.slow
@pytest.mark.xdist_group("onnx")
def test_an_own_encoder_is_exported_unless_it_branches_on_values(train):
    Path("onnx_eyes.py").write_text(
        "from torch import nn\n"
        "def plain(space):\n    return nn.Sequential(nn.Linear(3, 9), nn.Dropout())\n"
        "class Branching(nn.Identity):\n"
        "    def forward(self, x):\n        return x if x.sum() > 0 else -x\n"
    )
    settings = {"env.id": f"{TINY}:three_doors", "stop.steps": 1000}
    plain, branching = (
        distrl.load_policy(train(settings | {"network.encoder": f"onnx_eyes.py:{name}"}))
        for name in ("plain", "Branching")
    )
    del sys.modules["onnx_eyes"]
    export_onnx(plain, Path("plain.onnx"))
    session = onnxruntime.InferenceSession("plain.onnx")
    assert session.run(None, {"observation": np.arange(3)})[0].tolist() == [0, 1, 2]
    with pytest.raises(distrl.InputError, match="do not branch"):
        export_onnx(branching, Path("branching.onnx"))
    assert not Path("branching.onnx").exists()


@pytest.mark.slow
def test_the_command_writes_both_files_and_says_what_the_model_takes(train):
    run = train({"env.id": "CartPole-v1", "stop.steps": 100})
    done = distrl_command("export", run.path, "--onnx", "a.onnx", "--replay", "a.parquet")
    assert (done.returncode, done.stderr) == (0, "")
    assert "observation  float32 [batch, 4]" in done.stdout
    assert f"Wrote {run.summary['replay_size']} transitions" in done.stdout
