"""Several games of one env that are under way, each waiting for one player."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from distrl.arrays import MASK, Observation
from distrl.envs import infos
from distrl.envs.game import TURN, Sight, Turn
from distrl.envs.spaces.roster import Roster
from distrl.envs.stepping.batch import STEPS_TO_FORGIVE, require_finite
from distrl.envs.stepping.calls import Call
from distrl.envs.stepping.records import Episode
from distrl.envs.stepping.steppers import SingleEnvs

RESULTS = ("won", "drawn", "lost")


class Side(Protocol):
    """What plays a team."""

    def act(self, games: "Games", envs: list[int]) -> Sequence[Any]:
        """The actions of the players who are due in these games, which are in order."""


class Games:
    """A *seat* is one player of one game: number `env × players + player`."""

    def __init__(
        self, singles: SingleEnvs, rng: np.random.Generator, summed: Sequence[str]
    ) -> None:
        self.singles, self.codec, self.count = singles, singles.codec, len(singles.latest)
        assert self.codec.players is not None
        self.roster: Roster = self.codec.players
        self._players, self._summed = len(self.roster.names), summed
        seats = self.count * self._players
        self.turns = [Turn([], None)] * self.count
        self.remade: list[int] = []
        """The envs that raised in the latest move. Each has begun another game."""
        self.observation: Observation = {}
        self.first, self.reward = np.ones(seats, bool), np.zeros(seats)
        self.rngs = [rng] * seats
        """These four are by seat, as of its latest turn."""
        self._is_in, self._returns = np.zeros(seats, bool), np.zeros(seats)
        self._infos: list[dict[str, Any]] = [{} for _ in range(seats)]
        self._sums = [defaultdict[str, float](float) for _ in range(seats)]
        self._moves, self._is_new = np.zeros(self.count, int), np.ones(self.count, bool)

    def seats(self, envs: Sequence[int]) -> list[int]:
        """Those that are due in these games."""
        return [env * self._players + self.turns[env].due.player for env in envs]  # type: ignore[union-attr]

    def move(self, calls: dict[int, Call]) -> list[int]:
        """Gives the envs that have a new turn. A call with no action begins a game."""
        for env, call in calls.items():
            self._is_new[env] = call.action is None
        answered, self.remade = self.singles.exchange(calls), self.singles.take_remade()
        for env in answered:
            self._follow(env, self.singles.latest[env].info[TURN])
        if going := [env for env in answered if self.turns[env].due]:
            self._show(
                self.seats(going), self.singles.frames([self.singles.latest[e] for e in going])
            )
        if self.singles.restarter.has_streaks:
            is_over = np.array([env in answered and env not in going for env in range(self.count)])
            self.singles.restarter.forgive(is_over | (self._moves >= STEPS_TO_FORGIVE))
        return answered

    def calls(self, waiting: dict[Side, list[int]]) -> dict[int, Call]:
        """Each side acts for all of its games at once."""
        chosen = (zip(envs, side.act(self, envs), strict=True) for side, envs in waiting.items())
        return {env: Call(action) for some in chosen for env, action in some}

    def draw_from(self, env: int, rng: np.random.Generator) -> None:
        self.rngs[env * self._players : (env + 1) * self._players] = [rng] * self._players

    def last_frame(self, sight: Sight) -> Observation:
        """Of a player who leaves, [1, ...]."""
        codec, seen = self.codec, sight.observation
        frame = {
            one.key: one.encode(one.finite(one.shaped(one.pick(seen)))[None]) for one in codec.parts
        }
        if codec.mask_source:
            mask = np.ones(codec.actions.mask_size) if sight.mask is None else sight.mask
            frame[MASK] = codec.encode_mask(mask, episode_over=True)[None]
        return frame

    def returns(self, env: int) -> list[float]:
        return list(self._returns[env * self._players :][: self._players].tolist())

    def episode(self, env: int, team: int, length: int) -> Episode:
        """A team's score is its players' mean return, and the highest one wins."""
        returns, teams = self.returns(env), self.roster.teams
        means = [sum(returns[player] for player in one) / len(one) for one in teams]
        score, found = means.pop(team), defaultdict[str, list[float]](list)
        for seat in (env * self._players + player for player in teams[team]):
            for key, value in (infos.numbers(self._infos[seat]) | self._sums[seat]).items():
                found[key].append(value)
        info = {key: sum(values) / len(values) for key, values in found.items()}
        if means:
            lead = 0 if math.isclose(score, max(means), rel_tol=1e-5) else score - max(means)
            results = dict(zip(RESULTS, map(float, (lead > 0, lead == 0, lead < 0)), strict=True))
            seat_name = f"{infos.BY_SEAT}{self.roster.names[teams[team][0]]}"
            info |= results | {
                f"{seat_name}/{k}": v for k, v in (results | {"score": score}).items()
            }
        return Episode(env, score, length, info)

    def _follow(self, env: int, turn: Turn) -> None:
        first = env * self._players
        if self._is_new[env] or env in self.remade:
            self._moves[env] = 0
            for seat in range(first, first + self._players):
                self._is_in[seat], self._returns[seat], self._infos[seat] = False, 0, {}
                self._sums[seat].clear()
        self.turns[env] = turn
        self._moves[env] += 1
        for sight in [*turn.leaving, turn.due] if turn.due else turn.leaving:
            seat, was_in = first + sight.player, self._is_in[first + sight.player]
            self._returns[seat] += sight.reward
            self._infos[seat], self._is_in[seat] = sight.info, sight is turn.due
            self.first[seat], self.reward[seat] = not was_in, sight.reward * was_in
            for key in self._summed if was_in else ():
                if np.isfinite(value := infos.number_at(sight.info, key)):
                    self._sums[seat][infos.metric_name(key)] += value

    def _show(self, seats: list[int], frames: Observation) -> None:
        for key, newest in frames.items():
            require_finite(key, newest)
            shown = newest if key == MASK else newest[:, None].repeat(self.codec.stack, axis=1)
            if key not in self.observation:
                self.observation[key] = shown[:1].repeat(len(self.first), axis=0)
            if key != MASK and self.codec.stack > 1:
                later = ~self.first[seats]
                shown[later, :-1] = self.observation[key][seats][later, 1:]
            self.observation[key][seats] = shown
