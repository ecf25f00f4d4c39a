"""Playing one episode with a policy, on observations straight from the user's env."""

import math
import re
from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np

from distrl.agent.acting import acting_by
from distrl.arrays import LAST_REWARD, MASK, Array, Observation
from distrl.config.settings import EnvSettings
from distrl.envs.images import prepared
from distrl.envs.spaces.codec import Codec, Part
from distrl.errors import InputError
from distrl.redaction import masked

if TYPE_CHECKING:
    from distrl.policies.policy import Policy


class PolicyEpisode:
    """One episode's stacked frames and recurrent state. Get one from `Policy.new_episode`."""

    def __init__(self, policy: "Policy") -> None:
        self._policy, self._act = policy, acting_by(policy._model, policy._samples, [policy._rng])
        self._reads_reward = LAST_REWARD in policy._model.initial_state(1)
        self._frames: deque[Observation] = deque(maxlen=policy._codec.stack)
        self._images = image_steps(policy._env, policy._codec)

    def act(self, observation: Any, reward: float | None = None, action_mask: Any = None) -> Any:
        """The action for the episode's next observation. `reward` is the last step's."""
        policy, codec, is_first = self._policy, self._policy._codec, not self._frames
        if reward is None and self._reads_reward and not is_first:
            raise InputError(
                "this policy reads the reward. From an episode's second step on, pass the last "
                "step's: episode.act(observation, reward=reward)."
            )
        if not math.isfinite(reward := reward or 0.0):
            raise InputError(f"the reward is {reward}. Give a finite number.")
        frame = {part.key: self._frame(part, observation) for part in codec.parts}
        mask = policy._mask(observation, action_mask, stacked=False)
        self._frames.extend([frame] * (codec.stack if is_first else 1))
        seen = {key: np.stack([one[key] for one in self._frames], axis=1) for key in frame}
        seen |= {} if mask is None else {MASK: codec.encode_mask(mask)[None]}
        return policy._for_env(
            self._act(seen, np.ones(1, bool), np.array([is_first]), np.array([float(reward)]))
        )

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


def is_atari(settings: EnvSettings, codec: Codec) -> bool:
    """Told without the env, which a deployed policy may lack."""
    stacks_unasked = settings.frame_stack == "auto" and codec.stack > 1
    return stacks_unasked or bool(re.search("ale/|noframeskip", str(settings.id).lower()))


def image_steps(settings: EnvSettings, codec: Codec) -> dict[str, dict[str, Any]]:
    """For each image that distrl prepares: its `resize`, and whether it gets `grayscale`."""
    by_default, steps = is_atari(settings, codec), {}
    resizes = isinstance(settings.resize, tuple) or (settings.resize == "auto" and by_default)
    greys = settings.grayscale is True or (settings.grayscale == "auto" and by_default)
    for part in codec.parts:
        if part.kind == "image" and (resizes or greys):
            steps[part.key] = {"resize": part.shape[1:] if resizes else None, "grayscale": greys}
    return steps


def preprocessing(settings: EnvSettings, codec: Codec) -> list[str]:
    """What lies between the user's env and the network, in order, as sentences."""
    steps = []
    if is_atari(settings, codec):
        steps.append(
            "Repeat each action for 4 frames, and take the brighter of the last two at each pixel."
        )
    if wrappers := masked(settings.wrappers, settings.not_secret, "env.wrappers")[0]:
        steps.append(f"Apply these Gymnasium wrappers, in order: {wrappers}.")
    for key, image in image_steps(settings, codec).items():
        if image["grayscale"]:
            steps.append(
                f"Turn `{key}` grey: 0.299 R + 0.587 G + 0.114 B, as cv2.COLOR_RGB2GRAY does."
            )
        if size := image["resize"]:
            steps.append(
                f"Resize `{key}` to a height of {size[0]} and a width of {size[1]}, by averaging "
                "areas, as cv2.INTER_AREA does. Do not scale its values."
            )
    if codec.stack > 1:
        steps.append(
            f"Stack the last {codec.stack} observations, oldest first, on the second axis. "
            "At an episode's start, repeat its first. A mask is not stacked."
        )
    return steps
