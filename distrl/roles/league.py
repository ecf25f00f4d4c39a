"""The evaluator of self-play, which also plays the pool: for ratings, and for the best policy."""

import dataclasses
import functools
from collections.abc import Callable
from typing import cast

from distrl.envs.eval_envs import EpisodeSet
from distrl.envs.players.games import Side
from distrl.envs.players.matches import Matches
from distrl.envs.stepping.records import Episode
from distrl.roles import ratings
from distrl.roles.evaluator import Evaluator, EvaluatorSpec, Series
from distrl.roles.messages import Best, Evaluation, EvaluationReport, FinalEvaluation
from distrl.roles.opponents import Pool
from distrl.roles.weights import Store, Weights
from distrl.watchdog import Watchdog

RATED_AGAINST = 3
"""A past policy gets its rating from games against so many of those before it."""


class League(Evaluator):
    """Scores against `eval.opponent` soon stop telling policies apart, and one that exploits that
    opponent may itself be easy to beat. So the newest policy is the best, unless the best so far
    does clearly better against the pool and `eval.opponent` together."""

    def __init__(self, spec: EvaluatorSpec, store: Store, watchdog: Watchdog, restart: int) -> None:
        super().__init__(spec, store, watchdog, None, restart)
        self._matches = cast(Matches, self._envs)
        self._pool = Pool(spec.agent, store, self._model.device)
        self._own: list[Episode] = []
        """The latest games of the newest weights against the pool."""

    def _usual(self, job: Evaluation) -> EvaluationReport:
        self._pool.follow(job.weights)
        self._own = self._against_all(job.weights, Series.FRESH + job.env_steps)
        report, known = super()._usual(job), self._rated(job.ratings)
        sides, teams = list(known.values()), len(self._matches.games.roster.teams)
        places = (index // teams % (len(sides) + 1) for index in range(len(self._own)))
        results = [
            (ratings.points(one), sides[place])
            for place, one in zip(places, self._own, strict=True)
            if place < len(sides)
        ]
        return dataclasses.replace(report, ratings=known, rating=ratings.performance(results))

    def _challenged(
        self,
        job: Evaluation,
        best: Best,
        new: Best,
        fresh: EpisodeSet,
        mine: Callable[[], list[Episode]],
    ) -> Best:
        theirs = self._against_all(best.weights, Series.FRESH + job.env_steps)
        return best if self._tally.is_clearly_better(theirs, self._own) else new

    def _winner(self, job: FinalEvaluation, played: dict[int, list[Episode]]) -> int:
        newest = job.others[0]  # Or one that has reached `stop.score`.
        if job.best is None or job.best.weights.serial == newest.serial or len(job.others) > 1:
            return newest.serial
        self._pool.follow(newest)
        both = (self._against_all(one, Series.SHARED) for one in (job.best.weights, newest))
        return (job.best.weights if self._tally.is_clearly_better(*both) else newest).serial

    def _against_all(self, weights: Weights, series: int) -> list[Episode]:
        count = max(
            self._count, len(self._matches.games.roster.teams) * (len(self._pool.sides) + 1)
        )
        some = EpisodeSet(self._spec.seed + 1, series, range(count))
        sides: list[Side | None] = [*self._pool.sides.values(), None]
        return self._against(sides, lambda: self._play(weights, self._ways[0], some))

    def _rated(self, known: dict[str, float]) -> dict[str, float]:
        """The pool's ratings. The oldest that no rated one can meet takes the latest rating."""
        rated: dict[int, float] = {}
        for steps, side in self._pool.sides.items():
            if str(steps) in known or not rated:
                rated[steps] = known.get(str(steps), [0.0, *known.values()][-1])
                continue
            earlier, teams = list(rated)[-RATED_AGAINST:], len(self._matches.games.roster.teams)
            count = teams * max(len(earlier), self._count // teams // 4)
            some = EpisodeSet(self._spec.seed + 2, Series.FRESH + steps, range(count))
            played = self._against(
                [self._pool.sides[one] for one in earlier],
                functools.partial(self._matches.play, side, some, interrupted=self._interrupted),
            )
            others = (rated[earlier[index // teams % len(earlier)]] for index in range(count))
            rated[steps] = ratings.performance(
                list(zip(map(ratings.points, played), others, strict=True))
            )
        return {str(steps): rating for steps, rating in rated.items()}

    def _against(
        self, sides: list[Side | None], play: Callable[[], list[Episode]]
    ) -> list[Episode]:
        """The games go round the `sides`, from each seat. None is `eval.opponent`."""
        usual, teams = self._matches.against, len(self._matches.games.roster.teams)
        self._matches.against = lambda i, rng: sides[i // teams % len(sides)] or usual(i, rng)
        try:
            return play()
        finally:
            self._matches.against = usual
