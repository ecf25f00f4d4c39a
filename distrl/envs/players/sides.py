"""What can play a team: chance, a policy, or a function of the env's own observations."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distrl.arrays import MASK
from distrl.envs.eval_envs import Acting
from distrl.envs.game import OwnAction, Sight
from distrl.envs.players.games import Games
from distrl.envs.stepping.records import Act
from distrl.errors import InputError


class PolicySide:
    """It serves one `Games`. With no `acting`, every action is random."""

    def __init__(self, acting: Acting | None, epsilon: float = 0.0) -> None:
        self._acting, self._epsilon = acting, epsilon if acting else 1.0
        self._act: Act | None = None

    def act(self, games: Games, envs: list[int]) -> Sequence[Any]:
        seats, actions = games.seats(envs), games.codec.actions
        seen = {key: values[seats] for key, values in games.observation.items()}
        chosen: Any = [None] * len(seats)
        if self._acting is not None:
            self._act = self._act or self._acting(games.rngs)
            due = np.zeros(len(games.first), bool)
            due[seats] = True
            chosen = self._act(seen, due, games.first & due, games.reward)
        for row, seat in enumerate(seats) if self._epsilon else ():
            if games.rngs[seat].random() < self._epsilon:
                mask = seen[MASK][row : row + 1] if MASK in seen else None
                chosen[row] = actions.random(games.rngs[seat], 1, mask)[0]
        return list(actions.for_envs(np.asarray(chosen)))


class ScriptSide:
    def __init__(self, script: Callable[[Any, Any, str], Any]) -> None:
        """It takes a player's observation, mask and name."""
        self._script = script

    def act(self, games: Games, envs: list[int]) -> Sequence[Any]:
        return [self._action(games, due) for env in envs if (due := games.turns[env].due)]

    def _action(self, games: Games, sight: Sight) -> OwnAction:
        roster, name = games.roster, games.roster.names[sight.player]
        action = self._script(sight.observation, sight.mask, name)
        actions = roster.spaces[roster.groups[sight.player]].actions or games.codec.actions
        try:
            if actions.kind == "discrete":
                actions.encode(np.reshape(action, (1, -1)))
        except (InputError, TypeError, ValueError):
            raise InputError(
                f"the function that plays {name} gave {action!r:.60}. Give an action of its space."
            ) from None
        return OwnAction(action)
