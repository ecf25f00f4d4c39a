import resource
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

import distrl
from distrl.policies.video import filming
from tests import tiny


class Lamp(tiny.Counter):
    """Brighter with each of its three steps. Its sides are odd, which MP4 does not allow."""

    def __init__(self, render_mode=None, picture=lambda level: np.full((33, 47, 3), level)):
        super().__init__(((3,),))
        self.render_mode, self.picture, self.shown = render_mode, picture, Path("shown")
        self.metadata = {"render_modes": ["rgb_array", "human"], "render_fps": 10}

    def step(self, action):
        if self.render_mode == "human":
            self.shown.touch()
        return super().step(action)

    def render(self):
        return self.picture(int(self.state[2]) * 80)


def read(file):
    reader = imageio_ffmpeg.read_frames(str(Path(file).absolute()))
    return next(reader), [np.frombuffer(frame, np.uint8) for frame in reader]


@pytest.mark.parametrize("name", ["-a: film.mp4", "new/film.GIF"])
def test_a_video_has_a_frame_for_each_reset_and_step(train, name):
    run = train({"stop.steps": 8}, Lamp)
    assert distrl.evaluate(run, 2, env=Lamp, video=name).lengths == [3, 3]
    facts, frames = read(name)
    assert facts["fps"] == 10
    assert [np.median(frame) for frame in frames] == pytest.approx([0, 80, 160, 240] * 2, abs=4)


@pytest.mark.parametrize(
    ("env_id", "size", "fps"), [("CartPole-v1", (600, 400), 50), ("ALE/Pong-v5", (160, 210), 15)]
)
def test_real_envs_are_filmed_at_their_own_size_and_speed(train, env_id, size, fps):
    settings = {"env.id": env_id, "env.max_episode_steps": 8, "stop.steps": 8}
    distrl.evaluate(train(settings | {"network.encoder": "flat"}), 1, video="film.mp4")
    facts, frames = read("film.mp4")
    assert (facts["size"], facts["fps"], len(frames)) == (size, fps, 9)


def test_render_opens_the_env_for_a_human_also_beside_a_video(train, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    run = train({"stop.steps": 8}, Lamp)
    distrl.evaluate(run, 1, env=Lamp, render=True)
    assert Path("shown").exists()
    distrl.evaluate(run, 1, env=Lamp, render=True, video="film.mp4")
    assert len(read("film.mp4")[1]) == 4


def film_noise(file, frames):
    with filming(file) as film:
        for frame in np.random.default_rng(0).integers(256, size=(frames, 99, 99, 3)):
            film.add(frame.astype(np.uint8), 30)


@pytest.mark.parametrize("name", ["film.mp4", "film.gif"])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.999])
def test_a_video_that_the_disk_cuts_short_replaces_no_file(name, share):
    film_noise(file := Path(name), 100)
    earlier, limits = file.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(len(earlier) * share), limits[1]))
    try:
        with pytest.raises(distrl.RunError, match="ffmpeg could not write the video"):
            film_noise(file, 100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (file.read_bytes(), list(Path().glob(".*partial"))) == (earlier, [])


@pytest.mark.parametrize(
    ("env", "name", "cause"),
    [
        (Lamp, "film.avi", "End it in .mp4 or .gif"),
        (tiny.Counter, "film.mp4", "Give it a render_mode"),
        (lambda **mode: Lamp(**mode, picture=lambda _: None), "film.mp4", "gave no picture"),
        (
            lambda **mode: Lamp(**mode, picture=lambda n: np.ones((n + 2, 4))),
            "film.mp4",
            "one size",
        ),
    ],
)
def test_what_cannot_be_filmed_is_explained_and_harms_no_file(train, env, name, cause):
    run = train({"stop.steps": 8}, Lamp)
    Path(name).write_text("earlier")
    with pytest.raises(distrl.InputError, match=cause):
        distrl.evaluate(run, 1, env=env, video=name)
    assert (Path(name).read_text(), list(Path().glob(".*partial"))) == ("earlier", [])
