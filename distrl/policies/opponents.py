"""Opponents by name: chance, functions, policies and runs."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from distrl.config import usercode
from distrl.config.entries import names_agent
from distrl.envs.players.games import Side
from distrl.envs.players.sides import PolicySide, ScriptSide
from distrl.envs.spaces.codec import Codec
from distrl.errors import InputError
from distrl.policies.baselines import Heuristic, guarded
from distrl.policies.policy import Policy, load_policy
from distrl.roles.opponents import Share


@dataclass(frozen=True)
class Opponent:
    """It travels to other processes, where a function is imported by its name."""

    player: Policy | Heuristic | str | None
    """None plays at random."""

    @staticmethod
    def of(given: Any, codec: Codec, setting: str, trust_code: bool = False) -> "Opponent":
        """Raises `InputError` if it cannot be loaded, or cannot play in an env of that codec."""
        if isinstance(given, str) and names_agent(given):
            usercode.load_callable(given, setting)
            return Opponent(given)
        if given == "random" or callable(given):
            return Opponent(given if callable(given) else None)
        try:
            policy = (
                given if isinstance(given, Policy) else load_policy(given, trust_code=trust_code)
            )
        except InputError as error:
            raise InputError(f"{setting}: {error}") from None
        if _outline(policy._codec) != _outline(codec):
            raise InputError(
                f"{setting} has a policy for other players, spaces or preprocessing. Give one that "
                "was trained on this env, with the same env.frame_stack."
            )
        return Opponent(policy)

    @property
    def is_script(self) -> bool:
        return not isinstance(self.player, Policy | None)

    def __call__(self) -> Side:
        player = self.player
        if isinstance(player, Policy):
            return PolicySide(functools.partial(player._model.acting, player._samples))
        if player is None:
            return PolicySide(None)
        function = usercode.load_callable(player, "opponent") if isinstance(player, str) else player
        return ScriptSide(guarded(function))


def shares_of(given: Any, codec: Codec, setting: str, trust_code: bool = False) -> list[Share]:
    pairs = given.items() if isinstance(given, Mapping) else [(given, 1.0)]
    return [
        Share(share, None if one == "self" else Opponent.of(one, codec, setting, trust_code))
        for one, share in pairs
    ]


def _outline(codec: Codec) -> Codec:
    return replace(codec.public, players=codec.players and replace(codec.players, teams=()))
