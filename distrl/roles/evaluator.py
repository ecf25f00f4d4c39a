"""The evaluator: plays whole episodes, and chooses the best policy by them."""

import dataclasses
import enum
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distrl import seeds
from distrl.agent.builder import Builder
from distrl.config.settings import EvalSettings
from distrl.envs.eval_envs import EpisodeSet, EvalEnvs, Interruption, Kept, Rules
from distrl.envs.players.games import Side
from distrl.envs.players.matches import Matches
from distrl.envs.recipe import EnvRecipe
from distrl.envs.stepping.batch import EnvBatch
from distrl.envs.stepping.records import Episode
from distrl.networks.devices import acting_device, arithmetic
from distrl.replay.logs import HeldOut
from distrl.roles import diagnosis
from distrl.roles.messages import Best, Evaluation, EvaluationReport, FinalEvaluation, Interrupted
from distrl.roles.opponents import Share, against
from distrl.roles.weights import Store, Weights, WeightsReceiver
from distrl.watchdog import Watchdog

MOST_FINAL_EPISODES, TRACED_STEPS = 200, 1000
FRESH_SETS = 8
"""In an env that goes through its cases in order, fresh episodes are taken from so many sets after
the curve's, since each earlier case costs a reset."""


class Series(enum.IntEnum):
    """Sets of episodes. The numbers enter the seed, so they never change."""

    CURVE = 0
    """The same for each evaluation of a run, so that its curve moves only with the policy."""
    SHARED = 1
    """The same for all runs, whatever their seeds."""
    FINAL = 2
    LOADED = 3
    """For `distrl eval`."""
    FRESH = 4
    """Each evaluation adds its steps to this."""


@dataclass(frozen=True)
class EvaluatorSpec:
    agent: Builder
    recipe: EnvRecipe
    envs: int
    actor_index: int
    """What an env factory is told: one past the last actor's."""
    settings: EvalSettings
    seed: int
    device: str = "cpu"
    baseline: Callable[[], Rules | Side] | None = None
    opponents: Sequence[Share] = ()
    """With several teams."""
    has_pool: bool = False
    is_offline: bool = False
    held_out: HeldOut | None = None
    """Both are for a run on logs alone, whose `envs` are 0 if it has no env."""


def games_for(settings: EvalSettings, teams: int) -> int:
    """The episodes of an evaluation, in which each team's seats are taken equally often."""
    return teams * (len(settings.cases) if settings.cases else -(-settings.episodes // teams))


class Evaluator:
    """It makes its own envs, unless it is lent an actor's."""

    def __init__(
        self,
        spec: EvaluatorSpec,
        store: Store,
        watchdog: Watchdog,
        lent: EnvBatch | None = None,
        restart: int = 0,
    ) -> None:
        self._spec, self._settings, recipe = spec, spec.settings, spec.recipe
        self._model = spec.agent.model(acting_device(spec.device), only_acts=True)
        self._receiver = WeightsReceiver(self._model.receive, store, only_acts=True)
        ways = {"greedy": [False], "sampled": [True], "auto": [False, True]}
        players = recipe.codec.players
        teams = len(players.teams) if players else 1
        ways |= {"auto": [True]} if teams > 1 else {}
        self._count, self._teams = games_for(spec.settings, teams), teams
        self._ways = ways[spec.settings.actions if self._model.can_sample else "greedy"]
        """Whether it samples, in each way that it may act."""

        def make(count: int) -> EnvBatch:
            rng = seeds.stream(spec.seed, seeds.Role.EVALUATOR, restart=restart)
            return recipe.open(
                count,
                rng,
                must_end=players is not None,
                actor_index=spec.actor_index,
                watchdog=watchdog,
                singly=True,
                lazily=True,
            )

        self._baseline: Any = spec.baseline and spec.baseline()
        self._baseline_curve: tuple[int, list[Episode] | None] = 0, None
        """A cutoff, and its episodes of the curve under that one."""
        self._envs: EvalEnvs | Matches
        if players:
            self._envs = Matches(recipe, make(spec.envs), against(spec.opponents))
        else:
            self._envs = (
                EvalEnvs(recipe, lent) if lent else EvalEnvs.opened(recipe, spec.envs, make)
            )

    def evaluate(
        self, job: Evaluation | FinalEvaluation, interrupted: Interrupted
    ) -> EvaluationReport:
        started, report = time.perf_counter(), EvaluationReport(job, 0.0)
        self._interrupted, self._cutoff, self._tally = interrupted, job.cutoff_steps, job.tally
        try:
            with arithmetic(self._model.device, "fp32"):
                report = self._usual(job) if isinstance(job, Evaluation) else self._final(job)
            report = dataclasses.replace(report, is_complete=True)
        except Interruption:
            pass
        faults, self._envs.faults = self._envs.faults, []
        return dataclasses.replace(report, seconds=time.perf_counter() - started, env_faults=faults)

    def close(self) -> None:
        self._envs.close()

    def _usual(self, job: Evaluation) -> EvaluationReport:
        """One that looks the best, or reaches the mark, has to do so on fresh episodes too."""
        tally, sign, count = self._tally, self._settings.sign, self._count
        curve = self._set(self._spec.seed, Series.CURVE, 0, count)
        if self._baseline_curve[0] != self._cutoff:
            self._baseline_curve = self._cutoff, self._play_baseline(curve)
        baseline = self._baseline_curve[1]
        samples, episodes = self._better_way(job.weights, curve, job.tries_sampling_below, job.mark)
        score, best, confirmed = tally.score(episodes, baseline), job.best, None
        first = count * (1 + job.env_steps // (self._settings.every_steps or 1) % FRESH_SETS)
        fresh = self._set(curve.seed, Series.FRESH + job.env_steps, first, count)
        mine = functools.cache(lambda: self._play(job.weights, samples, fresh))
        if score.reaches(job.mark, sign) and tally.score(mine()).reaches(job.mark, sign):
            confirmed = min(score, tally.score(mine()), key=lambda one: one.merit(sign))
        new = Best(job.weights, samples, score, curve=(self._cutoff, episodes))
        if best is None:
            best = None if score.mean is None else new
        elif confirmed is None and not job.is_last:  # Otherwise the final evaluation compares them.
            best = self._challenged(job, best, new, fresh, mine)
        random = []
        if job.random_indices:
            some = curve._replace(indices=job.random_indices)
            random = self._envs.play(None, some, self._cutoff, interrupted=self._interrupted)
        best = None if best is job.best else best
        return EvaluationReport(
            job, 0.0, [], True, episodes, samples, best, confirmed, random, baseline
        )

    def _challenged(
        self,
        job: Evaluation,
        best: Best,
        new: Best,
        fresh: EpisodeSet,
        mine: Callable[[], list[Episode]],
    ) -> Best:
        """The better of the two. `mine` are the new one's `fresh` episodes."""
        tally = self._tally
        if best.curve is None or best.curve[0] != self._cutoff:
            curve = self._set(self._spec.seed, Series.CURVE, 0, self._count)
            played = self._play(best.weights, best.samples, curve)
            best = dataclasses.replace(best, curve=(self._cutoff, played))
        assert best.curve is not None
        assert new.curve is not None
        new_merit, old_merit = tally.merits(new.curve[1], best.curve[1])
        if new_merit > old_merit:
            theirs = self._play(best.weights, best.samples, fresh)
            new_merit, old_merit = tally.merits(mine(), theirs)
            best, played = (new, mine()) if new_merit >= old_merit else (best, theirs)
            if best.is_provisional and tally.score(played).mean is not None:
                score = tally.score(played, self._play_baseline(fresh))
                best = dataclasses.replace(best, score=score)
        return best

    def _final(self, job: FinalEvaluation) -> EvaluationReport:
        tally, usual = self._tally, self._count
        rivals = {
            one.serial: one for one in [*([job.best.weights] if job.best else []), *job.others]
        }
        room = job.episodes_each * self._envs.at_once / (len(rivals) * len(self._ways) + 1)
        count = usual if self._settings.cases else max(usual, int(min(room, MOST_FINAL_EPISODES)))
        count -= count % self._teams
        shared = self._set(0, Series.SHARED, 0, count)
        results = [(one, *self._better_way(one, shared, mark=job.mark)) for one in rivals.values()]
        winner = self._winner(job, {one.serial: episodes for one, _, episodes in results})
        weights, samples, episodes = next(one for one in results if one[0].serial == winner)
        first = max(count, usual * (1 + FRESH_SETS))
        unused = self._set(self._spec.seed, Series.FINAL, first, count, Kept(1, TRACED_STEPS))
        played, baseline = self._play(weights, samples, unused), self._play_baseline(unused)
        score = tally.score(played, baseline)
        pairs = zip(tally.values(episodes), episodes, strict=True)
        scores = tuple(None if episode.has_failed else value for value, episode in pairs)
        remark = diagnosis.on_actions(played, self._spec.recipe.codec.actions)
        remark = "" if score.reaches(job.mark, self._settings.sign) else remark
        traces = {"policy": played[:1]} | ({"baseline": baseline[:1]} if baseline else {})
        best = Best(weights, samples, score, False, scores, remark=remark, traces=traces)
        best = dataclasses.replace(best, shared_excess=tally.score(episodes).excess)
        return EvaluationReport(
            job, 0.0, samples=results[-1][1], best=None if score.mean is None else best
        )

    def _winner(self, job: FinalEvaluation, played: dict[int, list[Episode]]) -> int:
        """The serial of the best weights. Of equals, the later win."""
        merits = self._tally.merits(*played.values())
        return max(zip(merits, range(len(merits)), played, strict=True))[2]

    def _set(
        self, seed: int, series: int, first: int, count: int, kept: Kept | None = None
    ) -> EpisodeSet:
        cases = self._settings.cases or ()
        return EpisodeSet(seed, series, range(first, first + count), cases, kept)

    def _play_baseline(self, some: EpisodeSet) -> list[Episode] | None:
        if self._baseline is None:
            return None
        return self._envs.play(self._baseline, some, self._cutoff, interrupted=self._interrupted)

    def _better_way(
        self,
        weights: Weights,
        some: EpisodeSet,
        tries_below: float | None = None,
        mark: float | None = None,
    ) -> tuple[bool, list[Episode]]:
        """Whether to sample, and the episodes that this gave. The mode stays if it is in doubt."""
        episodes, sign = self._play(weights, self._ways[0], some), self._settings.sign
        is_enough = any(self._tally.score(episodes).reaches(x, sign) for x in (tries_below, mark))
        if len(self._ways) > 1 and not is_enough:
            sampled = self._play(weights, True, some)
            if self._tally.is_clearly_better(sampled, episodes):
                return True, sampled
        return self._ways[0], episodes

    def _play(self, weights: Weights, samples: bool, some: EpisodeSet) -> list[Episode]:
        self._receiver.follow(weights)
        acting = functools.partial(self._model.acting, samples)
        return self._envs.play(
            acting, some, self._cutoff, self._settings.epsilon, self._interrupted
        )
