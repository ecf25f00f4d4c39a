import numpy as np
import pytest

import distrl
from distrl.config.settings import EnvSettings
from distrl.envs.source import EnvSource
from distrl.envs.trial.probe import probe
from tests.support import curve, run_inline

ACT_ONLY = {"replay.samples_per_insert": 1e-9, "network.encoder": "flat", "network.hidden": []}


@pytest.mark.parametrize(
    ("name", "sticky", "noops", "frames", "native"),
    [
        ("ALE/Pong-v5", 0.25, False, {4}, True),
        ("PongNoFrameskip-v4", 0, True, {4}, True),
        ("PongNoFrameskip-v0", 0.25, False, {4}, True),
        ("Pong-v4", 0, True, {2, 3, 4}, False),
    ],
)
def test_each_id_keeps_its_protocol_and_frames_are_skipped_once(
    name, sticky, noops, frames, native
):
    source = EnvSource(EnvSettings(id=name))
    env = source.make()
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == sticky
    starts = [env.reset(seed=0 if i == 0 else None)[1]["episode_frame_number"] for i in range(5)]
    assert (max(starts) > 0) == noops
    assert set(np.diff([env.step(0)[4]["episode_frame_number"] for _ in range(30)])) == frames
    vector = source.make_vector(1, must_end=False)
    assert (vector is not None) == native
    if native:
        vector.reset(seed=0)
        numbers = [vector.step(np.zeros(1, int))[4]["episode_frame_number"][0] for _ in range(5)]
        assert set(np.diff(numbers)) == frames


@pytest.mark.parametrize(
    "settings", [{}, {"env.resize": [72, 128], "env.grayscale": False, "env.frame_stack": 2}]
)
def test_make_env_shows_what_training_saw(train, settings):
    settings = ACT_ONLY | settings | {"env.id": "BreakoutNoFrameskip-v4", "env.kwargs.noop_max": 0}
    policy = distrl.load_policy(train(settings | {"stop.steps": 8}))
    rng = np.random.default_rng(0)
    envs = probe(policy._source(), 0).recipe.open(1, rng)
    assert envs.is_native
    envs.reset()
    env = policy.make_env("rgb_array")
    observation, _ = env.reset(seed=0)
    for action in rng.integers(4, size=100):
        assert env.observation_space.contains(observation)
        assert np.array_equal(
            envs.codec.encode_stacked(observation)["observation"], envs.observation["observation"]
        )
        envs.step(np.array([action]))
        observation = env.step(action)[0]
    assert env.render().shape == (210, 160, 3)
    assert policy.act(observation) in range(4)


def test_life_loss_and_clipping_change_learning_only(tmp_path):
    settings = ACT_ONLY | {
        "env.id": "QbertNoFrameskip-v4",
        "actors.envs_total": 1,
        "agent.epsilon": 1,
    }
    settings |= {"agent.reward_clip": 1, "agent.terminal_on_life_loss": True, "agent.n_step": 1}
    system = run_inline(tmp_path, settings | {"stop.steps": None, "stop.episodes": 1})
    chunks, rule = system.shards[0].unsaved(0, False).chunks, system.shards[0].spec.items.rule
    reward, ends = (
        np.concatenate([getattr(c, name)[c.owned] for c in chunks])
        for name in ("reward", "terminated")
    )
    game = slice(ends.argmax() + 1)
    learned = [np.concatenate([rule.windows(c)[column] for c in chunks])[game] for column in (2, 3)]
    assert curve(distrl.load_run(tmp_path), "train/score") == [reward[game].sum()]
    assert reward[game].max() >= 25
    assert np.array_equal(learned[0], reward[game] > 0)
    assert np.count_nonzero(learned[1] == 0) == 4


def test_the_ram_is_a_vector():
    codec = probe(
        EnvSource(EnvSettings(id="ALE/Pong-v5", kwargs={"obs_type": "ram"})), 0
    ).recipe.codec
    assert (codec.parts[0].shape, codec.stack) == ((128,), 1)
