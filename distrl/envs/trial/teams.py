"""Finding out who plays with whom."""

import contextlib
import fnmatch
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from distrl import seeds
from distrl.arrays import MASK
from distrl.envs.game import Game
from distrl.envs.players.games import Games
from distrl.envs.players.sides import PolicySide
from distrl.envs.spaces.roster import Roster, Teams
from distrl.envs.stepping.batch import EnvBatch
from distrl.envs.stepping.calls import Call
from distrl.envs.turns import TurnBased
from distrl.errors import InputError, UserCodeError, did_you_mean

GAMES, TELLING_GAMES, MOVES, SECONDS = 300, 30, 20_000, 10.0
"""The trial ends once so many games have paid anything, or at the first of these limits."""
Named = list[list[str] | str]


def with_teams(
    game: Game, envs: EnvBatch, given: Named | Teams | None, rng: np.random.Generator
) -> tuple[Roster, list[str]]:
    """Plays at random, and also gives notes. With nothing `given`, the rewards decide."""
    games, side, roster = Games(envs.singles, rng, ()), PolicySide(None), game.roster
    returns, notes, has_info_masks = list[list[float]](), list[str](), False
    deadline, call = (
        time.monotonic() + (0.5 if given else SECONDS),
        Call(None, seeds.draw_seed(rng)),
    )
    for _ in range(MOVES):
        if call.action is None and isinstance(game.api, TurnBased):
            game.api.paid = defaultdict(float)
        try:
            games.move({0: call})
        except UserCodeError:  # It may raise only now and then.
            break
        if (due := games.turns[0].due) is not None:
            is_seen = isinstance(due.observation, Mapping) and MASK in due.observation
            has_info_masks |= due.mask is not None and not is_seen
            call = games.calls({side: [0]})[0]
        else:
            returns, call = [*returns, games.returns(0)], Call(None)
            notes = notes or _on_rewards(game, returns[-1])
        telling = sum(map(any, returns)) >= (2 if given else TELLING_GAMES)
        if telling or len(returns) >= GAMES or time.monotonic() > deadline:
            break
    game.api.paid = None
    if isinstance(given, list):
        given = _named(given, roster.names)
    teams = given or _by_rewards(returns or _so_far(games), roster.names)
    return replace(roster, teams=teams, has_info_masks=has_info_masks), notes


def _so_far(games: Games) -> list[list[float]]:
    """Of a game that has not ended, once all players have heard of the same steps."""
    side, last = PolicySide(None), len(games.roster.names) - 1
    with contextlib.suppress(UserCodeError):
        for _ in range(last):
            if (due := games.turns[0].due) is not None and due.player != last:
                games.move(games.calls({side: [0]}))
    return [games.returns(0)]


def _by_rewards(returns: list[list[float]], names: tuple[str, ...]) -> Teams:
    table, everyone = np.array(returns), tuple(range(len(names)))
    tolerance = 1e-6 * np.abs(table).max()
    if len(names) == 1 or (table.any() and np.ptp(table, axis=1).max() <= tolerance):
        return (everyone,)
    if len(names) == 2 and table.any() and np.abs(table.sum(1)).max() <= tolerance:
        return (0,), (1,)
    cause = "their rewards are neither equal nor opposite" if table.any() else "none was paid"
    apart = f"[[{names[0]}], [{names[1] if len(names) == 2 else '…'}]]"
    raise InputError(
        f"random play does not show who plays with whom, since {cause}. For one team, set "
        f"players.teams='[[\"*\"]]'. For opponents, list each team's players or patterns: "
        f"players.teams='{apart}'. The players are {', '.join(names):.300}."
    )


def _named(given: Named, names: tuple[str, ...]) -> Teams:
    teams = []
    for patterns in ([one] if isinstance(one, str) else one for one in given):
        found = set[str]()
        for pattern in patterns:
            if not (matches := [pattern] if pattern in names else fnmatch.filter(names, pattern)):
                hint = did_you_mean(pattern, names) or f" They are {', '.join(names):.300}."
                raise InputError(f"players.teams has {pattern}, which matches no player.{hint}")
            found.update(matches)
        teams.append(tuple(sorted(map(names.index, found))))
    for index, name in enumerate(names):
        if (count := sum(index in team for team in teams)) != 1:
            raise InputError(f"players.teams puts {name} in {count} teams. Put it in one.")
    return tuple(sorted(teams))


def _on_rewards(game: Game, returns: list[float]) -> list[str]:
    if (paid := game.api.paid) is None:
        return []
    sums = [paid[name] for name in game.players.possible_agents]
    if np.allclose(np.array(sums, float).ravel(), returns):
        return []
    return [
        "The env's rewards do not add up to what last() gives, and distrl learns from last(). In "
        "step, set the mover's _cumulative_rewards to 0, fill rewards anew, and then call "
        "self._accumulate_rewards()."
    ]
