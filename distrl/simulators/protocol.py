"""The JSON that a program reads and writes, one object on a line."""

import json
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from gymnasium import spaces
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from distrl.arrays import as_numbers
from distrl.errors import did_you_mean
from distrl.simulators.simulator import Moment

M = TypeVar("M", bound=BaseModel)


class Breach(ValueError):
    """Says what is wrong with a line, in whole sentences with the remedy."""


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class _Discrete(_Message):
    type: Literal["discrete"]
    n: Annotated[int, Field(ge=1, le=2**31)]


class _Box(_Message):
    type: Literal["box"]
    low: Any
    high: Any


class _Dict(_Message):
    type: Literal["dict"]
    spaces: dict[str, "_Space"]


_Space = Annotated[_Discrete | _Box | _Dict, Field(discriminator="type")]


class _Greeting(_Message):
    observation_space: _Space
    action_space: _Space


class _Answer(_Message):
    observation: Any
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: dict[str, Any] | None = None
    action_mask: list[Any] | None = None


def read_spaces(line: bytes) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    """Observations are float64, so that the trial of the env can tell what float32 would lose."""
    given = _parsed(_Greeting, line)
    return _space(given.observation_space, np.float64), _space(given.action_space, np.float32)


def read_moment(line: bytes, space: spaces.Space[Any], actions: spaces.Space[Any]) -> Moment:
    given = _parsed(_Answer, line)
    if isinstance(actions, spaces.Discrete) and given.action_mask is not None:
        flags = as_numbers(given.action_mask)
        if flags is None or flags.size != actions.n:
            raise Breach(f"The action_mask must have {actions.n} flags, one for each action.")
    return Moment(**vars(given) | {"observation": _value(given.observation, space, "observation")})


def request(message: dict[str, Any]) -> bytes:
    return json.dumps(message, default=_plain).encode() + b"\n"


def _plain(array: Any) -> Any:
    """With the fewest digits, since the float32 of a bound such as 0.1 lies beyond it."""
    return (np.asarray(array, str).astype(float) if array.dtype == np.float32 else array).tolist()


def _parsed(kind: type[M], line: bytes) -> M:
    try:
        return kind.model_validate_json(line)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
    place = ".".join(map(str, fault["loc"]))
    if fault["type"] == "json_invalid":
        raise Breach(f"{fault['msg']}. Write one JSON object on one line, with finite numbers.")
    if fault["type"] == "extra_forbidden" and len(fault["loc"]) == 1:
        hint = did_you_mean(place, kind.model_fields) or f" Use {', '.join(kind.model_fields)}."
        raise Breach(f"{place!r:.60} is not a key of this line.{hint}")
    raise Breach(f"{place!r:.60}: {fault['msg']:.200}.")


def _space(given: _Discrete | _Box | _Dict, dtype: Any) -> spaces.Space[Any]:
    if isinstance(given, _Discrete):
        return spaces.Discrete(given.n)
    if isinstance(given, _Dict):
        return spaces.Dict({key: _space(one, dtype) for key, one in given.spaces.items()})
    try:
        low, high = (np.array(one, dtype, ndmin=1) for one in (given.low, given.high))
        low[np.isnan(low)], high[np.isnan(high)] = -np.inf, np.inf
        low, high = np.broadcast_arrays(low, high)
        return spaces.Box(low, high, dtype=dtype)
    except (TypeError, ValueError, OverflowError):
        raise Breach(
            "A box needs lists of numbers or nulls of one shape, with no low above its high."
        ) from None


def _value(given: Any, space: spaces.Space[Any], name: str) -> Any:
    if isinstance(space, spaces.Dict):
        if not isinstance(given, dict) or given.keys() != space.keys():
            raise Breach(f"The {name} must be an object with the keys {', '.join(space)}.")
        return {key: _value(given[key], one, f"{name}'s {key}") for key, one in space.items()}
    array = as_numbers(given)
    if isinstance(space, spaces.Discrete):
        if not (isinstance(given, int | float) and 0 <= given < space.n and given == int(given)):
            raise Breach(f"The {name} must be a whole number from 0 to {space.n - 1}.")
        return int(given)
    if array is None or np.atleast_1d(array).shape != space.shape or not np.isfinite(array).all():
        raise Breach(f"The {name} must be finite numbers in the shape {list(space.shape or ())}.")
    return np.atleast_1d(array).astype(float)
