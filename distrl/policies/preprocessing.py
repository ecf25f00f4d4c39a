"""What lies between the user's env and a policy: images, masks and the form of an action."""

import re
from typing import Any

import numpy as np

from distrl.arrays import MASK, Array
from distrl.config.settings import EnvSettings
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.roster import PLAYER, STATE, Roster
from distrl.envs.spaces.schema import CATEGORIES, NUMBERS, Schema
from distrl.errors import InputError
from distrl.redaction import masked


class Seat:
    """Between the policy's terms and those of one player, or of a table. Otherwise it is idle."""

    def __init__(
        self, codec: Codec, player: Any, state: Any = None, for_critic: bool = False
    ) -> None:
        self.codec, self._roster, self._state = (
            codec if for_critic else codec.public,
            codec.players,
            state,
        )
        self.parts, self.is_padded = self.codec.parts, False
        if self._roster is None:
            if player is not None or state is not None:
                raise InputError("this policy's env has one player. Leave player= and state= out.")
            return
        self._player = self._roster.index(player)
        own = self._roster.spaces[self._roster.groups[self._player]]
        self.parts, self.is_padded = own.parts, own.actions is not None
        if state is None and any(part.key == STATE for part in self.codec.parts):
            raise InputError("this policy's critic sees the whole game. Pass state=env.state().")

    def shared(self, observation: Any, mask: Any) -> tuple[Any, Any]:
        if (roster := self._roster) is None:
            return self.codec.table.shared(observation) if self.codec.table else observation, mask
        if mask is None and roster.has_info_masks:
            raise InputError(
                f"this policy was trained with action masks. Pass {MASK}=info['{MASK}']."
            )
        mask = roster.own_mask(observation, {}) if mask is None else mask
        state = {} if self._state is None else {STATE: np.ravel(self._state)}
        return roster.observation(self._player, observation) | state, roster.mask(
            self._player, mask
        )

    def own(self, action: Any) -> Any:
        if self._roster is not None:
            return self._roster.own_action(self._player, action)
        return self.codec.table.own(action) if self.codec.table else action


def given_mask(
    codec: Codec, observation: Any, mask: Any, stacked: bool = True, batched: bool = False
) -> Any:
    """The one that was given, or else the observation's own."""
    source = codec.mask_source
    if mask is not None or source is None:
        return mask
    if source != "observation":
        where = f"info['{MASK}']" if source == "info" else "env.action_masks()"
        raise InputError(f"this policy was trained with action masks. Pass action_mask={where}.")
    try:
        if stacked and codec.stack > 1:
            return np.asarray(observation[MASK])[:, -1] if batched else observation[MASK][-1]
        return observation[MASK]
    except (LookupError, TypeError, ValueError):
        raise InputError(f"the observation has no `{MASK}`. Give it as the env does.") from None


def for_env(codec: Codec, action: Array) -> Any:
    """From a batch of one."""
    if (actions := codec.actions).kind != "continuous":
        return actions.for_envs(action)[0]
    return np.asarray(actions.decode(action)[0])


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
    steps = _for_players(codec.players) if codec.players else []
    steps += _for_table(codec.table) if codec.table else []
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


def _for_players(roster: Roster) -> list[str]:
    steps = [f"Give `{PLAYER}` the player's place, from 0, in {list(roster.names)}."]
    steps += [
        f"Flatten `{key}`, with each category one-hot, and pad it with zeros to {width} values."
        for key, width in roster.widths.items()
        if width
    ]
    if roster.choices:
        steps.append(f"Give `{MASK}` a true for each action that this player can take now.")
    if roster.elements:
        steps.append(
            "A player with continuous actions takes as many of the action's continuous elements as "
            "it needs. They run from −1 to 1, so scale them to its own bounds."
        )
    return steps


def _for_table(table: Schema) -> list[str]:
    steps, gaps = [], [one for one in table.numbers if one.has_gaps]
    if table.numbers:
        steps.append(f"Give `{NUMBERS}` the columns {[one.name for one in table.numbers]}.")
    if gaps:
        fills = {one.name: one.fill for one in gaps}
        steps.append(
            f"Fill empty cells with {fills}. After the last column, add a 1 for each of these "
            "that was empty, and a 0 for each that was not."
        )
    steps += [
        f"Give element {place} of `{CATEGORIES}` the place, from 0, of {one.name} in "
        f"{[*(one.values or ()), *[None] * one.has_gaps]}."
        for place, one in enumerate(table.categories)
    ]
    return steps + [
        f"Element {place} of `action` is "
        + (f"the place of {one.name} in {list(one.values)}." if one.values else f"{one.name}.")
        for place, one in enumerate(table.action)
    ]
