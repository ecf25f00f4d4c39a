"""Atari games under the protocol of their id, one at a time or through ALE's vector env."""

from dataclasses import dataclass
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

SIZE = (84, 84)
SCREEN = (210, 160)
STACK = 4
FRAMES_PER_SECOND = 60
_NATIVE_ARGUMENTS = {
    "game",
    "repeat_action_probability",
    "full_action_space",
    "max_num_frames_per_episode",
}


def is_atari(maker: object) -> bool:
    return isinstance(maker, EnvSpec) and maker.entry_point == "ale_py.env:AtariEnv"


@dataclass(frozen=True)
class Game:
    """A game and how it is played."""

    arguments: dict[str, Any]
    """For ALE."""
    skip: tuple[int, int]
    """The fewest and the most frames in a step."""
    noop_max: int
    grayscale: bool

    @staticmethod
    def of(spec: EnvSpec, kwargs: dict[str, Any], grayscale: bool) -> "Game":
        """The id's protocol: sticky actions if it has them, and otherwise no-op starts.

        `NoFrameskip` ids leave the skipping to their user, so they get the usual 4 here.
        """
        arguments = {**spec.kwargs, **kwargs}
        skip = arguments.pop("frameskip")
        if skip == 1 and "frameskip" not in kwargs:
            skip = 4
        noop_max = arguments.pop("noop_max", 0 if arguments["repeat_action_probability"] else 30)
        span = (skip, skip) if isinstance(skip, int) else (skip[0], skip[1] - 1)
        return Game(arguments, span, noop_max, grayscale)

    @property
    def has_screen(self) -> bool:
        return self.arguments.get("obs_type") != "ram"

    @property
    def is_native(self) -> bool:
        """Whether ALE's vector env can play it."""
        return self.skip[0] == self.skip[1] and set(self.arguments) <= _NATIVE_ARGUMENTS

    def single(self, render_mode: str | None) -> gym.Env[Any, Any]:
        from ale_py.env import AtariEnv

        _silence()
        defaults = {
            "obs_type": "grayscale" if self.grayscale else "rgb",
            "render_mode": render_mode,
        }
        return _Steps(AtariEnv(frameskip=1, **{**defaults, **self.arguments}), self)

    def vector(
        self, count: int, size: tuple[int, int] | None
    ) -> gym.vector.VectorEnv[Any, Any, Any]:
        """Raw rewards, whole games and single frames: the rest is done where it can be undone."""
        from ale_py.vector_env import AtariVectorEnv

        _silence()
        height, width = size or SCREEN
        vector: gym.vector.VectorEnv[Any, Any, Any] = AtariVectorEnv(
            num_envs=count,
            num_threads=1,
            img_height=height,
            img_width=width,
            grayscale=self.grayscale,
            stack_num=1,
            frameskip=self.skip[0],
            maxpool=self.skip[0] > 1,
            noop_max=self.noop_max,
            reward_clipping=False,
            use_fire_reset=False,
            **self.arguments,
        )
        return vector


def _silence() -> None:
    from ale_py import ALEInterface, LoggerMode

    ALEInterface.setLoggerMode(LoggerMode.Error)


class _Steps(gym.Wrapper[Any, Any, Any, Any]):
    """No-op starts, frame skipping and the maximum of two frames, as ALE's vector env does them.

    Gymnasium's AtariPreprocessing counts and pools in other ways, so its frames would differ.
    """

    def __init__(self, env: gym.Env[Any, Any], game: Game) -> None:
        super().__init__(env)
        self._game = game
        self.metadata = env.metadata | {"render_fps": FRAMES_PER_SECOND / np.mean(game.skip)}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        frame, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(self._game.noop_max + 1)):
            frame, _, terminated, truncated, info = self.env.step(0)
            if terminated or truncated:
                frame, info = self.env.reset(options=options)
        return frame, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total, frames = 0.0, []
        for _ in range(self.np_random.integers(*self._game.skip, endpoint=True)):
            frame, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            frames.append(frame)
            if terminated or truncated:
                break
        if self._game.has_screen and len(frames) > 1:
            frame = np.maximum(frames[-2], frames[-1])
        return frame, total, terminated, truncated, info
