import numpy as np
import pytest
from gymnasium import spaces

import distrl
from distrl.config import presets
from distrl.errors import InputError
from distrl.runtime.plan import make_plan
from tests import tiny
from tests.support import curve


def lamp(shape, dtype=np.uint8):
    """A picture that is dark, or lit in its first or its last half."""
    high = 255 if dtype == np.uint8 else 1

    def show(case):
        image = np.zeros(shape, dtype)
        halves = np.array_split(image, 2, axis=1)
        if case:
            halves[case - 1][...] = high
        return image

    return lambda: tiny.Match(spaces.Box(0, high, shape, dtype), show)


def solves(run, env):
    return distrl.evaluate(distrl.load_policy(run, env=env, last=True), 20).mean == 1


@pytest.mark.parametrize(
    ("shape", "dtype", "stored"),
    [
        ((4, 84, 84), np.uint8, (4, 84, 84)),
        ((84, 84, 3), np.uint8, (3, 84, 84)),
        ((84, 84), np.uint8, (1, 84, 84)),
        ((4, 5, 5), np.uint8, (4, 5, 5)),
        ((10, 10, 4), np.bool_, (4, 10, 10)),
        ((210, 160, 3), np.uint8, (3, 210, 160)),
        ((24, 30, 3), np.float64, (3, 24, 30)),
    ],
)
def test_every_layout_is_recognised_and_learned(train, shape, dtype, stored):
    env = lamp(shape, dtype)
    assert (
        make_plan("dqn", {"replay.capacity": 2000}, env).env.recipe.codec.parts[0].shape == stored
    )
    settings = {
        "stop.steps": 200,
        "learner.batch_size": 8,
        "replay.samples_per_insert": 3,
        "learner.lr": 5e-4 if np.prod(shape) > 5000 else 5e-3,
    }
    assert solves(train(settings | {"agent.epsilon": 1}, env), env)


@pytest.mark.parametrize(("layout", "stored"), [("channels_last", (5, 4, 5)), ("flat", (100,))])
def test_the_layout_can_be_overridden(layout, stored):
    plan = make_plan("dqn", {"env.image_layout": layout}, lamp((4, 5, 5)))
    assert plan.env.recipe.codec.parts[0].shape == stored


@pytest.mark.parametrize("channels_first", [True, False])
def test_images_inside_a_dict_are_resized_greyed_and_stacked(train, channels_first):
    image = np.zeros((4, 8, 3), np.uint8)
    image[:, :4, 0] = 255
    image = np.moveaxis(image, -1, 0) if channels_first else image
    space = spaces.Dict(eye=spaces.Box(0, 255, image.shape, np.uint8), case=spaces.Discrete(3))

    def env():
        return tiny.Match(space, lambda case: {"eye": image, "case": case})

    settings = {
        "env.resize": [1, 2],
        "env.grayscale": True,
        "env.frame_stack": 3,
        "stop.steps": 600,
    }
    policy = distrl.load_policy(train(settings, env), env=env)
    observation, _ = policy.make_env().reset(seed=0)
    assert observation["eye"].shape == ((3, 1, 1, 2) if channels_first else (3, 1, 2, 1))
    assert observation["eye"].reshape(3, 2).tolist() == [[76, 0]] * 3
    assert policy.act(observation) == observation["case"][-1]


def test_stacked_vectors_reveal_what_one_frame_hides(train):
    class Recall(tiny.Match):
        def reset(self, **arguments):
            self.waiting = True
            return super().reset(**arguments)

        def step(self, action):
            waiting, self.waiting = self.waiting, False
            return (np.zeros(1), 0, False, False, {}) if waiting else super().step(action)

    def env():
        return Recall(spaces.Box(0, 3, (1,)), lambda case: np.array([case + 1.0]))

    assert solves(train({"env.frame_stack": 2}, env), env)
    assert not solves(train({}, env), env)


@pytest.mark.parametrize(
    ("settings", "shape", "expected"),
    [
        ({}, (84, 84), "conv 32 k8 s4, conv 64 k4 s2, conv 64 k3 s1, 128"),
        ({}, (10, 10, 4), "conv 16 k3 s1, 128"),
        ({"network.convolutions": [[8, 6, 2]]}, (84, 84), "conv 8 k6 s2, 128"),
        ({"network.encoder": "flat"}, (84, 84), "128"),
    ],
)
def test_the_encoder_follows_the_size_or_the_settings(settings, shape, expected):
    settings = settings | {"network.hidden": [128]}
    assert make_plan("dqn", settings, lamp(shape)).footprint.description.startswith(f"{expected};")


@pytest.mark.parametrize(
    ("settings", "shape", "message"),
    [
        ({"network.encoder": "nature"}, (10, 10, 4), "shrunk to 1×1"),
        ({"network.encoder": "nature"}, (3, 3), "has no image"),
        ({"env.resize": [8, 8]}, (3, 3), "need an image"),
        ({"env.grayscale": True}, (4, 84, 84), "these have 4 channels"),
        ({}, (4, 84, 84, 3), "use env.frame_stack"),
    ],
)
def test_what_does_not_fit_the_image_is_refused(settings, shape, message):
    with pytest.raises(InputError, match=message):
        make_plan("dqn", settings, lamp(shape))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in presets.files()
        if name.startswith(("pixels", "apex", "atari", "pong", "minatar"))
    ],
)
def test_each_pixel_preset_trains_on_a_real_env(name):
    settings = {"runtime": "inline", "replay.warmup": 32, "replay.capacity": 1000, "stop.steps": 96}
    settings |= {
        "actors.count": 1,
        "actors.envs_each": 2,
        "actors.sync_every_steps": 32,
        "replay.shards": 1,
    }
    settings |= {"learner.batch_size": 8, "replay.samples_per_insert": 1, "eval.every_steps": None}
    assert np.isfinite(curve(distrl.train(name, settings, progress=False), "learner/loss")[-1])
