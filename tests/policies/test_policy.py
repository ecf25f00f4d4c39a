import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import distrl
from distrl.errors import InputError
from distrl.policies.policy_file import read_policy
from tests import tiny
from tests.support import TINY


@pytest.fixture
def file(train):
    return train({"env.id": "CartPole-v1", "stop.steps": 300}).path / "last.safetensors"


def rewrite(file, arrays=None, **changes):
    with safe_open(file, "numpy") as opened:
        header = json.loads(opened.metadata()["distrl"])
    save_file(arrays or load_file(file), file, {"distrl": json.dumps(header | changes)})


def test_a_file_is_complete_in_itself(file, tmp_path):
    before = distrl.evaluate(file.parent, 5, seed=3)
    moved = file.rename(tmp_path / "moved.safetensors")
    assert distrl.evaluate(moved, 5, seed=3) == before != distrl.evaluate(moved, 5, seed=4)
    policy = distrl.load_policy(moved)
    observation, _ = policy.make_env().reset(seed=0)
    q = policy.q_values(observation)
    assert (policy.act(observation), policy.value(observation)) == (q.argmax(), q.max())
    with pytest.raises(InputError, match=r"shape \(3,\), and should have \(4,\)"):
        policy.act(np.zeros(3))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "is damaged"),
        (lambda file: save_file({"x": np.zeros(1)}, file), "not a distrl policy"),
        (lambda file: rewrite(file, format_version=99), "Upgrade distrl"),
        (lambda file: rewrite(file, codec={}), "damaged settings"),
        (lambda file: rewrite(file, {"x": np.zeros(1)}), "do not fit"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(file, damage, message):
    damage(file)
    with pytest.raises(InputError, match=message):
        distrl.load_policy(file)


@pytest.mark.parametrize(
    "env",
    [{"id": "os:getpid"}, {"id": "x.py"}, {"id": "CartPole-v1", "wrappers": [{"os.getpid": {}}]}],
)
def test_every_way_for_a_file_to_name_code_needs_trust(file, env):
    rewrite(file, env=env)
    with pytest.raises(InputError, match="--trust-code"):
        distrl.load_policy(file).make_env()


def test_evaluate_heeds_its_options_for_a_policy_that_is_already_loaded(train):
    run = train({"env.id": f"{TINY}:three_doors"})
    policy = distrl.load_policy(run.path / "best.safetensors")
    with pytest.raises(InputError, match="trust_code=True"):
        distrl.evaluate(policy)
    assert distrl.evaluate(policy, trust_code=True).mean == 1
    with pytest.raises(InputError, match="only a run has a last"):
        distrl.evaluate(policy, last=True)


def test_a_setting_from_a_newer_version_is_not_taken_for_damage(train):
    file = train({"env.id": "CartPole-v1", "stop.steps": 8}).path / "best.safetensors"
    stored = read_policy(file)
    stored.header["network"]["noisy"] = True
    save_file(stored.arrays, file, {"distrl": json.dumps(stored.header)})
    with pytest.raises(InputError, match="`noisy`, from a newer distrl"):
        distrl.load_policy(file)


@pytest.mark.parametrize("env", [tiny.Noise, tiny.three_doors])
def test_nan_in_an_observation_is_refused_and_blamed(train, env):
    policy = distrl.load_policy(train({"stop.steps": 10}, env))
    with pytest.raises(InputError, match=r"^the observation holds NaN or infinity\. Give finite"):
        policy.act(np.full(env().observation_space.shape, np.nan))


@pytest.mark.parametrize("preset", ["dqn", "nec"])
def test_a_pickled_policy_acts_the_same(train, preset):
    policy = distrl.load_policy(train({"stop.steps": 200}, tiny.Noise, preset))
    copy, seen = pickle.loads(pickle.dumps(policy)), np.arange(3.0)
    assert copy.q_values(seen).tolist() == policy.q_values(seen).tolist()
    assert copy.make_env().observation_space == tiny.Noise().observation_space


def test_a_policy_of_an_agent_that_this_version_lacks_says_so(train):
    _, header, arrays, _ = read_policy(train({"stop.steps": 10}, tiny.Noise))
    header["agent"]["name"] = "muzero"
    safetensors.numpy.save_file(arrays, "new.safetensors", {"distrl": json.dumps(header)})
    with pytest.raises(InputError, match="of 'muzero', which this distrl lacks"):
        distrl.load_policy("new.safetensors")
