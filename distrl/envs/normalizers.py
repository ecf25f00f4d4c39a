"""Gymnasium's normalising wrappers, which distrl switches off.

Each instance keeps running statistics of its own, and no policy saves them. Scores would shrink as
the statistics grow, and a loaded policy would see other numbers than it learned from.
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward


def found_in(env: gym.Env[Any, Any]) -> list[str]:
    """The names of those that run or have been bypassed. One that the user froze does no harm."""
    return [
        type(wrapper).__name__
        for wrapper in _inside_out(env)
        if isinstance(wrapper, NormalizeObservation | NormalizeReward)
        and (wrapper.update_running_mean or not wrapper.epsilon)
    ]


def bypass(env: gym.Env[Any, Any]) -> None:
    """Makes them pass values on as they are, in the spaces that they declare.

    A clip that follows one is meant for standardised values, so it is bypassed too.
    """
    shape, has_raw_rewards = None, False
    for wrapper in _inside_out(env):
        if isinstance(wrapper, NormalizeObservation) and wrapper.update_running_mean:
            space = wrapper.env.observation_space
            shape = space.shape or ()
            # The wrapper's space has no bounds, by which a picture would otherwise be scaled.
            _freeze(wrapper, wrapper.obs_rms, 255 if len(shape) > 1 and space.dtype == "u1" else 1)
        elif isinstance(wrapper, NormalizeReward) and wrapper.update_running_mean:
            has_raw_rewards = True
            _freeze(wrapper, wrapper.return_rms, 1)
        elif shape is not None and isinstance(wrapper, gym.ObservationWrapper):
            if _clips(wrapper.observation, wrapper.env.observation_space.shape or ()):
                vars(wrapper)["observation"] = _same
        elif has_raw_rewards and _clips(getattr(wrapper, "reward", _same), ()):
            vars(wrapper)["reward"] = _same


def _inside_out(env: gym.Env[Any, Any]) -> list[Any]:
    return [*_inside_out(env.env), env] if isinstance(env, gym.Wrapper) else []


def _freeze(wrapper: Any, statistics: Any, deviation: int) -> None:
    wrapper.update_running_mean, wrapper.epsilon = False, 0.0
    statistics.mean = np.zeros_like(statistics.mean)
    statistics.var = np.full_like(statistics.var, deviation**2)


def _clips(convert: Callable[[Any], Any], shape: tuple[int, ...]) -> bool:
    """Whether it leaves a small value alone, and gives one answer for two large ones."""
    try:
        small, large, larger = (convert(np.full(shape, value)[()]) for value in (0.5, 1e6, 1e7))
        return np.array_equal(small, np.full(shape, 0.5)) and np.array_equal(large, larger)
    except Exception:
        return False


def _same(value: Any) -> Any:
    return value
