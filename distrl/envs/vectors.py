"""A Gymnasium vector env: its autoreset modes, and one of its envs on its own."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array

from distrl.arrays import MASK
from distrl.envs.spaces.masks import Layout
from distrl.envs.spaces.reading import action_codec
from distrl.errors import InputError

Vector = VectorEnv[Any, Any, Any]


def autoreset_mode(vector: Vector) -> AutoresetMode:
    if (given := vector.metadata.get("autoreset_mode")) is None:
        raise InputError(
            "the vector env does not say when it resets an env whose episode has ended. Add "
            'metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP} to its class, '
            "or SAME_STEP if an episode's last step returns the first observation of the next."
        )
    try:
        return AutoresetMode(given)
    except ValueError:
        raise InputError(
            f"the vector env's autoreset_mode is {given!r}. Give a gymnasium.vector.AutoresetMode."
        ) from None


def require_usable(vector: Vector) -> None:
    for name in ("num_envs", "single_observation_space", "single_action_space"):
        if getattr(vector, name, None) is None:
            raise InputError(f"the vector env has no {name}. Set it in __init__.")
    while isinstance(vector, VectorWrapper):
        if type(vector).__name__ == "ClipAction":  # It declares no bounds, and clips to these.
            vector.single_action_space = vector.env.single_action_space
        if type(vector).__name__ in ("NormalizeObservation", "NormalizeReward"):
            raise InputError(
                f"no policy saves the statistics of the vector wrapper {type(vector).__name__}. "
                "Remove it: distrl standardises observations and scales rewards itself."
            )
        if type(vector).__name__ == "DictInfoToList":
            raise InputError("distrl reads a vector env's info as a dict. Remove DictInfoToList.")
        vector = vector.env


def batched(space: gym.Space[Any], items: list[Any]) -> Any:
    out: Any = create_empty_array(space, len(items))
    return concatenate(space, items, out)


def row_of(batch: Any, index: int) -> Any:
    """One env's share of batched observations, or of an array that holds an object for each."""
    if isinstance(batch, Mapping):
        return {key: row_of(values, index) for key, values in batch.items()}
    return tuple(row_of(one, index) for one in batch) if isinstance(batch, tuple) else batch[index]


def info_of(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One env's share of a vector env's `info`. A key with no `_key` beside it holds for all."""
    found: dict[str, Any] = {}
    for key, values in info.items():
        flags, is_flag = info.get(f"_{key}"), str(key).startswith("_") and key[1:] in info
        if is_flag or (flags is not None and not flags[index]):
            continue
        if isinstance(values, Mapping):
            found[key] = info_of(values, index)
        elif (isinstance(values, list) or getattr(values, "ndim", 0) > 0) and index < len(values):
            found[key] = values[index]
        elif np.isscalar(values):
            found[key] = values
    return found


def final_of(info: Mapping[str, Any], index: int) -> tuple[Any, dict[str, Any]]:
    """The last observation and `info` of an env that was reset in the same step."""
    if "final_obs" not in info:
        raise InputError(
            "the vector env resets in the same step, and its info has no `final_obs`. Give the "
            "last observation of each episode there."
        )
    last = info.get("final_info", info)
    own = info_of(last, index) if isinstance(last, Mapping) else last[index]
    return row_of(info["final_obs"], index), own


def owner(vector: Vector, name: str) -> Any:
    """The outermost of the vector env and its wrappers that has this attribute, if any."""
    while not hasattr(vector, name) and isinstance(vector, VectorWrapper):
        vector = vector.env
    return vector if hasattr(vector, name) else None


def inner_envs_have(vector: Vector, name: str) -> bool:
    """Whether it is made of single envs, as Gymnasium's are, which have this attribute."""
    whole = owner(vector, "call")
    return whole is not None and all(whole.call("has_wrapper_attr", name))


def set_attribute(vector: Vector, name: str, value: Any) -> bool:
    """False if it has none of this name."""
    if inner_envs_have(vector, name):
        owner(vector, "call").set_attr(name, [copy.deepcopy(value) for _ in range(vector.num_envs)])
    elif (found := owner(vector, name)) is not None:
        setattr(found, name, copy.deepcopy(value))
    else:
        return False
    return True


def masks_method(vector: Vector) -> Any:
    """What gives the masks of all its envs; None if it has no `action_masks`."""
    if (found := owner(vector, "action_masks")) is not None:
        return found.action_masks
    if inner_envs_have(vector, "action_masks"):
        return lambda: owner(vector, "call").call("action_masks")
    return None


class Single(gym.Env[Any, Any]):
    """The first env of a vector env. Any others get its action, or one that their masks allow."""

    def __init__(self, vector: Vector, mask_layout: Layout | None = None) -> None:
        require_usable(vector)
        self._mask_layout = mask_layout
        self.vector, self._mode = vector, autoreset_mode(vector)
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self.metadata, self.render_mode = dict(vector.metadata), vector.render_mode
        self._masks, self._given_masks = masks_method(vector), dict[int, Any]()
        self._rng = np.random.default_rng(0)
        if (masks := self._masks) is not None:
            self.action_masks = lambda: row_of(_as_rows(masks()), 0)
        for name in ("compute_reward", "compute_terminated"):
            if (found := owner(vector, name)) is not None:
                setattr(self, name, getattr(found, name))
            elif inner_envs_have(vector, name):
                setattr(self, name, functools.partial(self._ask_first, name))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.vector.reset(seed=seed, **{"options": options} if options else {})
        self._note_masks(observation, info, range(self.vector.num_envs))
        return row_of(observation, 0), info_of(info, 0)

    def step(self, action: Any) -> Any:
        actions = batched(self.action_space, [action, *self._for_the_others(action)])
        observation, reward, terminated, truncated, info = self.vector.step(actions)
        self._note_masks(observation, info, range(self.vector.num_envs))
        ended = np.logical_or(terminated, truncated)
        seen, own = row_of(observation, 0), info_of(info, 0)
        if ended[0] and self._mode == AutoresetMode.SAME_STEP:
            seen, own = final_of(info, 0)
        elif ended[1:].any() and not ended[0] and self._mode == AutoresetMode.DISABLED:
            self._note_masks(*self.vector.reset(options={"reset_mask": ended}), ended.nonzero()[0])
        return seen, reward[0], terminated[0], truncated[0], own

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        return set_attribute(self.vector, name, value)

    def render(self) -> Any:
        return None if (frames := self.vector.render()) is None else frames[0]

    def close(self) -> None:
        self.vector.close()

    def _note_masks(self, observation: Any, info: Any, envs: Iterable[int]) -> None:
        holder = observation if isinstance(observation, Mapping) and MASK in observation else info
        if MASK in holder:
            self._given_masks |= dict.fromkeys(envs, holder[MASK])

    def _for_the_others(self, action: Any) -> list[Any]:
        others, masks = range(1, self.vector.num_envs), self._given_masks
        if others and not masks and self._masks is not None:
            masks = dict.fromkeys(others, _as_rows(self._masks()))
        return [self._allowed(masks[one], one, action) if masks else action for one in others]

    def _allowed(self, masks: Any, index: int, otherwise: Any) -> Any:
        """A mask has a flag for each value or for each combination. The probe reports a bad one."""
        for kinds in ("factored",), ("discrete",):
            with contextlib.suppress(InputError, LookupError, TypeError):
                actions = action_codec(self.action_space, kinds)
                if actions.kind != "continuous":
                    actions = dataclasses.replace(actions, mask_layout=self._mask_layout or "joint")
                    flags = actions.encode_mask(row_of(masks, index))
                    return actions.for_envs(actions.random(self._rng, 1, flags[None]))[0]
        return otherwise

    def _ask_first(self, method: str, *arguments: Any) -> Any:
        return owner(self.vector, "call").call(method, *arguments)[0]


def attribute_names(env: Any) -> frozenset[str] | None:
    """Those of an env and its wrappers. None if it may have others, which cannot be listed."""
    if isinstance(env, Single):
        return None if owner(env.vector, "call") else attribute_names(env.vector)
    if hasattr(type(env), "__getattr__") or hasattr(env, "roster"):
        return None
    is_wrapper = isinstance(env, gym.Wrapper | VectorWrapper)
    inner = attribute_names(env.env) if is_wrapper else frozenset()
    return None if inner is None else inner | frozenset(dir(env))


def _as_rows(masks: Any) -> Any:
    """`call` gives a tuple with one item for each env."""
    return list(masks) if isinstance(masks, tuple) else masks
