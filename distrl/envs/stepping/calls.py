"""One call to one env, and what is read from its answer."""

import copy
from typing import Any, NamedTuple

import numpy as np

from distrl.arrays import MASK, Array
from distrl.config import usercode
from distrl.envs.source import PORTING, Env
from distrl.envs.spaces.codec import Codec
from distrl.errors import DistrlError, InputError

NO_DECISION = "_distrl_no_decision"
"""In the `info` of a reset: the episode will end at once, so it has no mask to show."""


class Call(NamedTuple):
    """A step or, with no action, a reset."""

    action: Any
    seed: int | None = None
    options: Any = None


class Answer(NamedTuple):
    parts: list[Array]
    mask: Array | None
    observation: Any
    own_mask: Any
    """These two are as the env gave them."""
    info: dict[str, Any]
    lives: int
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


def answer(env: Env, codec: Codec, call: Call, pid: int) -> Answer:
    """`pid` is that of the calling process, which the env may fork."""
    action, own_mask, mask = call.action, None, None
    try:
        if action is None:
            (observation, info), outcome = reset(env, call.seed, call.options), (0.0, False, False)
        else:
            observation, reward, terminated, truncated, info = env.step(action)
            outcome = (as_reward(reward), bool(terminated), bool(truncated))
        info = info if isinstance(info, dict) else {}
        parts = [part.shaped(part.pick(observation)) for part in codec.parts]
        if codec.mask_source:
            own_mask = mask_of(env, codec.mask_source, observation, info)
            mask = _flags(codec, own_mask, outcome[1] or outcome[2] or NO_DECISION in info)
    except (Exception, SystemExit) as error:
        usercode.end_if_forked(error, pid)
        raise explain(error, "reset" if action is None else "step") from None
    lives = info.get("lives", 0)
    lives = int(lives) if isinstance(lives, int | np.integer) else 0
    return Answer(parts, mask, observation, own_mask, info, lives, *outcome)


def equip(env: Env, attributes: dict[str, Any]) -> None:
    with usercode.running("setting an attribute of the env"):
        for name, value in attributes.items():
            if not env.set_wrapper_attr(name, copy.deepcopy(value), force=False):
                raise lacks_attribute(name)


def mask_of(env: Env, source: str | None, observation: Any, info: dict[str, Any]) -> Any:
    if source == "method":
        return env.get_wrapper_attr("action_masks")()
    return (observation if source == "observation" else info).get(MASK)


def lacks_attribute(name: str) -> InputError:
    return InputError(
        f"set_env_attr names {name!r}, and the env has no such attribute. Correct the name, or "
        "give the attribute a first value in the env's __init__."
    )


def reset(env: Env, seed: int | None, options: Any = None) -> tuple[Any, dict[str, Any]]:
    result: Any = env.reset(seed=seed, **{} if options is None else {"options": options})
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise InputError(f"the env's reset did not return (observation, info). {PORTING}")
    return result


def explain(error: Exception | SystemExit, method: str) -> DistrlError:
    """The user's traceback; or, if the call itself failed, what the env has to look like."""
    explained = usercode.user_error(error, f"the env's {method}")
    if isinstance(explained, InputError) and explained is not error:
        return InputError(f"{explained}. Is it written for the old gym? {PORTING}")
    return explained


def as_reward(value: Any) -> float:
    if type(value) is float:
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise InputError(f"the env's reward is {value!r:.60}. Return one number.")
    return float(array.item())


def _flags(codec: Codec, mask: Any, is_over: bool) -> Array:
    if mask is None and not is_over:
        raise InputError(
            f"{codec.mask_source}['{MASK}'] came from reset but not from step. Give it in both."
        )
    return codec.encode_mask(np.ones(codec.actions.mask_size) if mask is None else mask, is_over)
