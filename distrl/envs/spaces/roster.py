"""An env's players, and the one observation and action that a policy has for all of them.

Parts that all players have alike stay as they are. Others are flattened, and padded with zeros.
Unequal discrete actions are padded with a mask, and unequal continuous ones with unused elements.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from distrl.arrays import MASK, Array
from distrl.envs.spaces.actions import ContinuousActions, DiscreteActions
from distrl.envs.spaces.parts import Part
from distrl.errors import InputError, did_you_mean

PLAYER, STATE = "player", "state"
"""The keys of an observation that say whose it is, and hold the env's `state()`."""
Teams = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class OwnSpaces:
    parts: tuple[Part, ...]
    actions: DiscreteActions | ContinuousActions | None
    """None if all players have the same action space."""


@dataclass(frozen=True)
class Roster:
    names: tuple[str, ...]
    spaces: tuple[OwnSpaces, ...]
    groups: tuple[int, ...]
    """Which of those each player has."""
    choices: int
    """The flags of a mask that every turn has, whether or not the env gives one."""
    obeys_masks: bool
    teams: Teams = ()
    has_info_masks: bool = field(default=False, compare=False)

    @property
    def has_opponents(self) -> bool:
        return len(self.teams) > 1

    @cached_property
    def team_size(self) -> int:
        """Of the largest."""
        return max(map(len, self.teams))

    @cached_property
    def widths(self) -> dict[str, int | None]:
        """By key: the width that a part is padded to, or None if it stays as it is."""
        versions: dict[str, list[Part]] = {}
        for part in (part for own in self.spaces for part in own.parts):
            versions.setdefault(key_of(part), []).append(part)
        return {
            key: None if parts == parts[:1] * len(self.spaces) else max(map(_width, parts))
            for key, parts in versions.items()
        }

    @cached_property
    def elements(self) -> int:
        """Of the continuous action that unequal ones are padded to."""
        found = [one.actions for one in self.spaces if isinstance(one.actions, ContinuousActions)]
        return max((one.size for one in found), default=0)

    @property
    def has_unused_elements(self) -> bool:
        """Whether some player's action is only a part of the padded one's continuous elements."""
        sizes = {(one.actions.kind, one.actions.size) for one in self.spaces if one.actions}
        return bool(self.elements) and len(sizes) > 1

    def index(self, name: Any) -> int:
        if name is None and len(self.names) == 1:
            return 0
        if name is None or str(name) not in self.names:
            hint = did_you_mean(str(name), self.names) or f" It has {', '.join(self.names):.300}."
            cause = (
                "Say whose turn it is, with player=" if name is None else f"None is {name!r:.60}"
            )
            raise InputError(f"this policy's env has several players. {cause}.{hint}")
        return self.names.index(str(name))

    def observation(self, player: int, own: Any) -> dict[str, Any]:
        """New arrays, from that player's own observation."""
        shared: dict[str, Any] = {k: np.zeros(n, "f4") for k, n in self.widths.items() if n}
        for part in self.spaces[self.groups[player]].parts:
            values, key = part.pick(own), key_of(part)
            if key not in shared:
                shared[key] = values
            elif part.kind == "category":
                indices = part.encode(part.shaped(values)[None])[0]
                shared[key][indices + np.cumsum((0, *part.sizes[:-1]))] = 1
            else:
                shared[key][: values.size] = part.shaped(values).ravel()
        return shared | {PLAYER: player}

    def own_mask(self, observation: Any, info: Mapping[str, Any]) -> Any:
        if not self.obeys_masks:
            return None
        if isinstance(observation, Mapping) and MASK in observation:
            return observation[MASK]
        return info.get(MASK)

    def mask(self, player: int, own: Any) -> Any:
        actions = self.spaces[self.groups[player]].actions
        if actions is None:
            return np.ones(self.choices, bool) if own is None and self.choices else own
        if not self.choices:
            return None
        flags = np.zeros(self.choices, bool)
        if isinstance(actions, DiscreteActions):
            flags[: actions.size] = True if own is None else actions.encode_mask(own)
        else:
            flags[0] = True
        return flags

    def own_action(self, player: int, shared: Any) -> Any:
        if (actions := self.spaces[self.groups[player]].actions) is None:
            return shared
        choice, vector = shared if self.choices and self.elements else (shared, shared)
        given: Array = np.asarray(choice if actions.kind == "discrete" else vector[: actions.size])
        return actions.for_envs(given[None])[0]


def key_of(part: Part) -> str:
    return f"observation.{part.key}" if part.key in (PLAYER, STATE) else part.key


def _width(part: Part) -> int:
    return sum(part.sizes) or int(np.prod(part.env_shape))
