"""Playing whole games between two sides, for an evaluation or a tournament."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distrl import seeds
from distrl.envs.eval_envs import EpisodeSet, Interruption
from distrl.envs.game import OwnAction
from distrl.envs.players.games import Games, Side
from distrl.envs.players.sides import PolicySide
from distrl.envs.recipe import EnvRecipe
from distrl.envs.stepping import traces
from distrl.envs.stepping.batch import EnvBatch
from distrl.envs.stepping.calls import Call
from distrl.envs.stepping.records import Episode, Trace
from distrl.errors import UserCodeError

Against = Callable[[int, np.random.Generator], Side | None]
"""The opponent in the game of this index. None stands for the side itself."""


@dataclass
class _Match:
    index: int
    team: int
    opponent: Side
    traced_steps: float
    length: int = 0
    trace: Trace = field(default_factory=list)
    open_rows: dict[int, dict[str, Any]] = field(default_factory=dict)
    """Of the trace, by player."""


class Matches:
    """The side that is scored takes each team's seats in turn, by the game's index."""

    def __init__(self, recipe: EnvRecipe, envs: EnvBatch, against: Against) -> None:
        settings, self.against = recipe.source.settings, against
        self.games = Games(envs.singles, np.random.default_rng(0), settings.summed_info)
        self.at_once, self._cutoff = envs.count, not recipe.has_limit and settings.cutoff_steps
        self.faults: list[str] = []

    def play(
        self,
        acting: Any,
        episodes: EpisodeSet,
        cutoff: int = 0,
        epsilon: float = 0.0,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> list[Episode]:
        """As `EvalEnvs.play`, of a `Side` too. Its envs cut their games by themselves."""
        own: Side = acting if hasattr(acting, "act") else PolicySide(acting, epsilon)
        games, pending = self.games, list(episodes.indices)[::-1]
        played, matches = dict[int, Episode](), dict[int, _Match]()
        games.singles.settle()
        games.singles.open(count := min(games.count, len(pending)))
        free, calls = list(range(count)), dict[int, Call]()
        with seeds.global_streams(episodes.rng(episodes.indices[0]).spawn(1)[0]):
            while pending or matches:
                if interrupted():
                    raise Interruption
                while pending and free:
                    env = free.pop()
                    matches[env], calls[env] = self._begin(env, pending.pop(), episodes, own)
                waiting = defaultdict[Side, list[int]](list)
                for env in games.move(calls):
                    match, turn = matches[env], games.turns[env]
                    if env in games.remade:
                        pending += [] if match.index in played else [match.index]
                        played[match.index] = Episode(env, 0.0, match.length, {}, has_failed=True)
                    elif turn.due is not None:
                        is_own = turn.due.player in games.roster.teams[match.team]
                        match.length += is_own
                        waiting[own if is_own else match.opponent].append(env)
                        continue
                    else:
                        self._trace(match, env, None)
                        found = games.episode(env, match.team, match.length)
                        is_cut = turn.is_cut and bool(self._cutoff)
                        played[match.index] = found._replace(trace=match.trace, is_cut=is_cut)
                    del matches[env]
                    free.append(env)
                calls = games.calls(waiting)
                for env, call in calls.items():
                    self._trace(matches[env], env, call.action)
        self.faults += games.singles.restarter.take_faults()
        if all(one.has_failed for one in played.values()):
            raise UserCodeError(f"{self.faults[-1]}\nNo game of the evaluation came to its end.")
        return [played[index] for index in episodes.indices]

    def close(self) -> None:
        self.games.singles.close()

    def _begin(self, env: int, index: int, episodes: EpisodeSet, own: Side) -> tuple[_Match, Call]:
        rng, teams = episodes.rng(index), len(self.games.roster.teams)
        cases, kept = episodes.cases, episodes.kept
        call = Call(
            None, seeds.draw_seed(rng), dict(cases[index // teams % len(cases)]) if cases else None
        )
        self.games.draw_from(env, rng)
        steps = kept.steps if kept and index in episodes.indices[: kept.traces] else 0
        return _Match(index, index % teams, self.against(index, rng) or own, steps), call

    def _trace(self, match: _Match, env: int, action: Any) -> None:
        """A row for each decision of the side that is scored."""
        if not match.traced_steps:
            return
        turn, roster = self.games.turns[env], self.games.roster
        for sight in [*turn.leaving, turn.due] if turn.due else turn.leaving:
            if (row := match.open_rows.pop(sight.player, None)) is not None:
                truncated = sight is not turn.due and not sight.terminated
                row |= {
                    "reward": sight.reward,
                    "terminated": sight.terminated,
                    "truncated": truncated,
                }
        due = turn.due
        if due and due.player in roster.teams[match.team] and len(match.trace) < match.traced_steps:
            is_own = isinstance(action, OwnAction)
            own = action.action if is_own else roster.own_action(due.player, action)
            row = {"player": roster.names[due.player]} | traces.flattened(
                "observation", due.observation
            )
            match.open_rows[due.player] = row | traces.flattened("action", own)
            match.trace.append(match.open_rows[due.player])
