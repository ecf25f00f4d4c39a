"""An actor's rows in games: one for each player of each game's learning team.

A player's step runs from one of its decisions to its next, or to the end of its episode.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from distrl import seeds
from distrl.arrays import INFO, MASK, TOTALS, Array, Observation
from distrl.envs.game import Sight
from distrl.envs.infos import number_at
from distrl.envs.players.games import Games, Side
from distrl.envs.stepping.calls import Call
from distrl.envs.stepping.records import Episode, Outcome
from distrl.envs.stepping.rows import Last


class Opponents(Protocol):
    def draw(self) -> Side:
        """For the other teams of one game."""

    def played(self, side: Side, episode: Episode) -> None: ...


class PlayerRows:
    """`Rows`. Each call plays on until every game waits for a learner, so batches keep one size."""

    def __init__(
        self,
        games: Games,
        opponents: Opponents | None,
        rng: np.random.Generator,
        recorded: Sequence[str] = (),
    ) -> None:
        self._games, self._opponents, self._rng = games, opponents, rng
        self._size, teams = games.roster.team_size, games.roster.teams
        self.count = games.count * self._size
        self._places = [{player: place for place, player in enumerate(team)} for team in teams]
        self._teams = (np.arange(games.count) + rng.integers(len(teams))).tolist()
        self._sides: dict[int, Side] = {}
        self._lengths = [0] * games.count
        self._totals = {key: np.zeros(self.count) for key in recorded}
        self.observation: Observation = {}
        self.frames: Observation = {}
        self.first, self.ended = np.ones(self.count, bool), np.zeros(self.count, bool)
        self.reward = np.zeros(self.count)
        self.last: Last | None = None
        self.ready: Array | None = None
        self.answered: Array | None = None
        self._is_due, self._is_open = np.zeros(self.count, bool), np.zeros(self.count, bool)
        self._early: list[Episode] = []
        """Games that ended in a reset, before any learner was due."""

    def reset(self) -> None:
        self._games.singles.settle()
        self._is_due[:] = self._is_open[:] = False
        for env in range(self._games.count):
            self._deal(env)
        seeded = {env: Call(None, seeds.draw_seed(self._rng)) for env in range(self._games.count)}
        self._early = self._play_on(seeded).episodes

    def step(self, actions: Array, playing: Array) -> Outcome:
        rows = (self._is_due & playing).nonzero()[0]
        self._is_due[rows], self._is_open[rows] = False, True
        given = self._games.codec.actions.for_envs(actions[rows])
        calls = dict(zip((rows // self._size).tolist(), map(Call, given), strict=True))
        for env in calls:
            self._lengths[env] += 1
        return self._play_on(calls)

    def set_attributes(self, attributes: dict[str, Any]) -> None:
        self._games.singles.set_attributes(attributes)

    def take_faults(self) -> list[str]:
        return self._games.singles.restarter.take_faults()

    def close(self) -> None:
        self._games.singles.close()

    def _deal(self, env: int) -> None:
        """The learners take each team's seats in turn."""
        self._teams[env], self._lengths[env] = (self._teams[env] + 1) % len(self._places), 0
        if self._opponents is not None:
            self._sides[env] = self._opponents.draw()

    def _play_on(self, calls: dict[int, Call]) -> Outcome:
        games, no = self._games, np.zeros(self.count, bool)
        info = {
            f"{g}/{k}": np.zeros(self.count, "f4") for k in self._totals for g in (INFO, TOTALS)
        }
        outcome = Outcome(
            no.copy(), np.zeros(self.count), no.copy(), no.copy(), no, self._early, {}, info
        )
        was_open, self._early, due = self._is_open.copy(), [], dict[int, int]()
        leaving: dict[int, Sight] = {}
        while calls or not due:
            answered, calls, waiting = games.move(calls), {}, defaultdict[Side, list[int]](list)
            for env in answered:
                if env in games.remade:
                    self._is_open[env * self._size : (env + 1) * self._size] = False
                    self._deal(env)
                turn, places = games.turns[env], self._places[self._teams[env]]
                for sight in (one for one in turn.leaving if one.player in places):
                    if self._finish(row := env * self._size + places[sight.player], sight, outcome):
                        leaving[row], outcome.terminated[row] = sight, sight.terminated
                        outcome.truncated[row] = not sight.terminated
                if turn.due is None:
                    outcome.episodes.append(self._episode(env))
                    calls[env] = Call(None)
                elif turn.due.player in places:
                    self._finish(
                        row := env * self._size + places[turn.due.player], turn.due, outcome
                    )
                    due[row] = env
                else:
                    waiting[self._sides[env]].append(env)
            calls |= games.calls(waiting)
        self._show(due, leaving)
        answered_rows = was_open & ~self._is_open
        self.answered = None if answered_rows.all() else answered_rows
        return outcome

    def _episode(self, env: int) -> Episode:
        episode = self._games.episode(env, self._teams[env], self._lengths[env])
        if self._opponents is not None:
            self._opponents.played(self._sides[env], episode)
        self._deal(env)
        return episode

    def _finish(self, row: int, sight: Sight, outcome: Outcome) -> bool:
        """Closes the row's open step, if it has one."""
        if not self._is_open[row]:
            return False
        self._is_open[row], outcome.stepped[row], outcome.reward[row] = False, True, sight.reward
        for key, totals in self._totals.items():
            value = np.nan_to_num(number_at(sight.info, key))
            totals[row] = value + totals[row] * (not self.first[row])
            outcome.info[f"{INFO}/{key}"][row], outcome.info[f"{TOTALS}/{key}"][row] = (
                value,
                totals[row],
            )
        return True

    def _show(self, due: dict[int, int], leaving: dict[int, Sight]) -> None:
        games, rows, self.last = self._games, list(due), None
        seats = games.seats(list(due.values()))
        before = self.observation or {
            key: values[:1].repeat(self.count, axis=0) for key, values in games.observation.items()
        }
        if leaving:
            last = {key: values.copy() for key, values in before.items()}
            for row, sight in leaving.items():
                for key, frame in games.last_frame(sight).items():
                    last[key][row] = (
                        frame[0] if key == MASK else np.concatenate([last[key][row, 1:], frame])
                    )
            self.last = Last(np.isin(np.arange(self.count), list(leaving)), _newest(last), last)
        self.observation = {key: values.copy() for key, values in before.items()}
        for key, values in self.observation.items():
            values[rows] = games.observation[key][seats]
        self.first, self.reward = self.first.copy(), self.reward.copy()
        self.first[rows], self.reward[rows] = games.first[seats], games.reward[seats]
        self.frames, self._is_due[rows] = _newest(self.observation), True
        self.ready = None if self._is_due.all() else self._is_due.copy()


def _newest(observation: Observation) -> Observation:
    return {key: values if key == MASK else values[:, -1] for key, values in observation.items()}
