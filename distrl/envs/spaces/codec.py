"""The one conversion between an env's spaces and the flat arrays that everything else sees.

A codec is plain data, so that it is saved with a policy and works without the env.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import TypeAdapter

from distrl.arrays import Array, Observation, T
from distrl.envs.spaces.actions import Actions
from distrl.envs.spaces.parts import Part
from distrl.envs.spaces.roster import Roster
from distrl.envs.spaces.schema import Schema
from distrl.errors import InputError


@dataclass(frozen=True)
class Codec:
    """An encoded *frame* is one observation of the env: {key: [..., *part.shape]}, and its mask.

    The network sees `stack` of them, oldest first: {key: [B, stack, *part.shape]}, and the mask
    of the newest, [B, actions].
    """

    parts: tuple[Part, ...]
    actions: Actions
    stack: int = 1
    mask_source: Literal["observation", "info", "method"] | None = None
    bypasses_normalizers: bool = field(default=False, compare=False)
    """It says how the envs of the run were made, and so how to make one for its policy."""
    players: Roster | None = None
    """If the env has several. The rest then describes what all of them are padded to."""
    table: Schema | None = None
    """If it was read from the columns of logs, with no env."""

    @cached_property
    def public(self) -> "Codec":
        """Of what a policy sees."""
        return replace(self, parts=tuple(one for one in self.parts if not one.is_privileged))

    @cached_property
    def privileged(self) -> "Codec":
        return replace(self, parts=tuple(one for one in self.parts if one.is_privileged))

    def without_privileged(self, observation: dict[str, T]) -> dict[str, T]:
        hidden = [part.key for part in self.privileged.parts]
        return {key: values for key, values in observation.items() if key not in hidden}

    def encode_stacked(self, observations: Any, count: int | None = None) -> Observation:
        """From so many observations of the env that `Policy.make_env` gives; None is a lone one."""
        leading = (*([] if count is None else [count]), *([self.stack] if self.stack > 1 else []))
        encoded = {}
        for part in self.parts:
            frames = part.shaped(part.finite(part.pick(observations)), leading)
            flat = part.encode(frames.reshape(-1, *part.env_shape))
            encoded[part.key] = flat.reshape(-1, self.stack, *part.shape)
        return encoded

    def encode_mask(self, mask: Any, episode_over: bool = False) -> Array:
        if self.actions.kind == "continuous":
            raise InputError("an action mask needs discrete actions. Leave it out.")
        flags = self.actions.encode_mask(mask)
        if self.actions.allows_any(flags):
            return flags
        if episode_over:
            return np.ones_like(flags)
        raise InputError(
            "the action mask allows no action. End the episode there, or allow at least one."
        )

    def ready_masks(self, masks: Array, count: int) -> Array | None:
        """So many masks at once, if each is already in its encoded form and allows an action."""
        actions = self.actions
        if actions.kind == "continuous" or masks.shape != (count, actions.mask_size):
            return None
        flags = masks.astype(bool)
        if actions.kind == "factored":
            return flags if np.logical_or.reduceat(flags, actions.offsets, 1).all() else None
        is_for_elements = len(actions.sizes) > 1 and sum(actions.sizes) == actions.size
        is_for_elements &= actions.mask_layout != "joint"
        return flags if flags.any(1).all() and not is_for_elements else None

    def action_name(self, action: Any) -> str:
        """One of distrl's actions in the user's own values."""
        decoded = self.actions.decode(np.asarray(action)[None])[0]
        own = self.table.own(decoded) if self.table else np.ravel(decoded).tolist()
        cells = own.values() if isinstance(own, dict) else own if isinstance(own, list) else [own]
        return ", ".join(f"{one:.5g}" if isinstance(one, float) else str(one) for one in cells)

    @property
    def frame_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def to_json(self) -> Any:
        return TypeAdapter(Codec).dump_python(self, mode="json")

    @staticmethod
    def from_json(saved: Any) -> "Codec":
        return TypeAdapter(Codec).validate_python(saved)
