"""Playing one episode with a policy, on observations straight from the user's env."""

import math
from collections import deque
from typing import Any

import numpy as np

from distrl.agent.acting import ActingModel
from distrl.arrays import LAST_REWARD, MASK, Array, Observation
from distrl.config.settings import EnvSettings
from distrl.envs.images import prepared
from distrl.envs.spaces.parts import Part
from distrl.envs.stepping.records import Act
from distrl.errors import InputError
from distrl.policies.preprocessing import Seat, for_env, given_mask, image_steps


class PolicyEpisode:
    """One episode's stacked frames and recurrent state. Get one from `Policy.new_episode`."""

    def __init__(self, model: ActingModel, act: Act, env: EnvSettings, player: Any = None) -> None:
        self._seat = Seat(model.spec.codec, player)
        self._act, self._codec = act, model.spec.codec.public
        self._reads_reward = LAST_REWARD in model.initial_state(1)
        self._frames: deque[Observation] = deque(maxlen=self._codec.stack)
        self._images = image_steps(env, self._codec)

    def act(self, observation: Any, reward: float | None = None, action_mask: Any = None) -> Any:
        """The action for the episode's next observation. `reward` is the last step's."""
        codec, is_first = self._codec, not self._frames
        if reward is None and self._reads_reward and not is_first:
            raise InputError(
                "this policy reads the reward. From an episode's second step on, pass the last "
                "step's: episode.act(observation, reward=reward)."
            )
        if not math.isfinite(reward := reward or 0.0):
            raise InputError(f"the reward is {reward}. Give a finite number.")
        observation, action_mask = self._seat.shared(observation, action_mask)
        frame = {part.key: self._frame(part, observation) for part in codec.parts}
        mask = given_mask(codec, observation, action_mask, stacked=False)
        self._frames.extend([frame] * (codec.stack if is_first else 1))
        seen = {key: np.stack([one[key] for one in self._frames], axis=1) for key in frame}
        seen |= {} if mask is None else {MASK: codec.encode_mask(mask)[None]}
        action = self._act(seen, np.ones(1, bool), np.array([is_first]), np.array([float(reward)]))
        return self._seat.own(for_env(codec, action))

    def _frame(self, part: Part, observation: Any) -> Array:
        values, steps = part.finite(part.pick(observation)), self._images.get(part.key)
        if steps and values.shape != part.env_shape and values.ndim in (2, 3):
            # Atari's screen loses its axis of colours; other images keep theirs.
            drops_axis = values.ndim == 3 and part.channels == "none"
            channels = "last" if drops_axis else part.channels
            values = prepared(
                values.astype(part.dtype), channels, steps["resize"], steps["grayscale"]
            )
            values = values[..., 0] if drops_axis and values.shape[2] == 1 else values
        return part.encode(part.shaped(values)[None])
