"""What a run takes over from the policy or the run that it goes on from."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from distrl.agent.builder import Builder
from distrl.config import references
from distrl.config.entries import is_url
from distrl.config.epsilon import Decay, epsilons
from distrl.config.settings import Config
from distrl.config.values import Linear, Position, value_at
from distrl.envs.spaces.codec import Codec
from distrl.errors import InputError
from distrl.policies.policy_file import read_policy
from distrl.storage import directory


def earlier_codec(config: Config) -> Codec | None:
    """It says how the env was read when those weights were learned."""
    for place in (None if is_url(config.run_dir) else config.run_dir, config.init_from):
        with contextlib.suppress(KeyError, ValueError):
            if (codec := Codec.from_json(_header(place)["codec"])).table:
                continue
            # Formats 1 and 2 read a mask by its number of flags, which no new run takes over.
            is_told = place == config.run_dir or getattr(codec.actions, "mask_layout", None)
            return codec if is_told else dataclasses.replace(codec, mask_source=None)
    return None


def starts_offline(config: Config) -> bool:
    """Whether `init_from` is a policy that has learned from logs alone."""
    with contextlib.suppress(InputError):
        return bool(_header(config.init_from).get("is_offline")) and not config.is_offline
    return False


def with_exploration(config: Config, agent: Builder) -> Config:
    """What the user has not set goes on from where it stood for the policy of `init_from`."""
    if config.init_from is None:
        return config
    names = {
        one for one in agent.exploration_settings() if f"agent.{one}" not in config.origin.given
    }
    # Whatever is wrong with that policy is reported when its weights are read.
    with contextlib.suppress(KeyError, TypeError, ValueError):
        header, kind = _header(config.init_from if names else None), type(config.agent)
        own = config.agent.model_dump()
        theirs = kind.model_validate(own | {k: v for k, v in header["agent"].items() if k in names})
        summary = directory.known(Path(config.init_from))
        ended = [summary.get(key, 2**62) for key in ("env_steps", "episodes")]
        steps, episodes = header.get("position", ended)
        steps, episodes = (2**62, 2**62) if header.get("is_offline") else (steps, episodes)
        rest = {
            name: _rest(getattr(theirs, name), Position(steps, episodes, 0, 1)) for name in names
        }
        return config.model_copy(update={"agent": kind.model_validate(own | rest)})
    return config


def _rest(schedule: Any, position: Position) -> Any:
    if isinstance(schedule, Decay):
        return schedule.model_copy(update={"start": epsilons(schedule, position)})
    if not isinstance(schedule, Linear):
        return schedule
    now, left = value_at(schedule, position.env_steps), schedule.steps - position.env_steps
    return Linear(start=now, end=schedule.end, steps=left) if left > 0 else schedule.end


def _header(place: str | None) -> dict[str, Any]:
    return read_policy(place, arrays=False).header if place and references.is_whole(place) else {}
