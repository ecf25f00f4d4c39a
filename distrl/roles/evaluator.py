"""The evaluator: plays whole episodes greedily, on envs of its own."""

import math
import statistics
import time
from dataclasses import dataclass

import numpy as np

from distrl import seeds
from distrl.agents.builder import Builder, Model
from distrl.arrays import MASK
from distrl.config.settings import EvalSettings
from distrl.envs.batch import EnvBatch, EnvRecipe
from distrl.envs.records import Episode
from distrl.envs.watchdog import Stopwatch
from distrl.networks.devices import acting_device, arithmetic
from distrl.roles.messages import Evaluation, EvaluationReport, Interrupted
from distrl.roles.scores import metric_of
from distrl.roles.weights import Follower, Store

RANDOM_EPISODES = 10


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
    has_own_process: bool = False
    """If not, it draws from the global random streams that an actor has seeded."""


class Evaluator:
    """It makes its own envs, unless it is lent an actor's."""

    def __init__(
        self,
        spec: EvaluatorSpec,
        store: Store,
        stopwatch: Stopwatch,
        lent: EnvBatch | None = None,
        restart: int = 0,
    ) -> None:
        self._settings, self._lent = spec.settings, lent
        stream = seeds.stream(spec.seed, seeds.Role.EVALUATOR, restart=restart)
        env_rng, self._rng, globals_rng = stream.spawn(3)
        if spec.has_own_process:
            seeds.seed_globals(globals_rng)
        self._model = spec.agent.model(acting_device(spec.device), only_acts=True)
        self._follower = Follower(self._model.receive, store, only_acts=True)
        self._envs = lent or spec.recipe.open(
            spec.envs, env_rng, actor_index=spec.actor_index, must_end=True, stopwatch=stopwatch
        )

    def evaluate(self, job: Evaluation, interrupted: Interrupted) -> EvaluationReport:
        started = time.perf_counter()
        self._follower.follow(job.weights)
        settings = self._settings

        def played(
            count: int = settings.episodes, epsilon: float = settings.epsilon
        ) -> list[Episode]:
            with arithmetic(self._model.device, "fp32"):
                return play(self._model, self._envs, count, epsilon, self._rng, interrupted)

        def score(some: list[Episode]) -> float:
            values = [settings.sign * metric_of(one, settings) for one in some]
            return statistics.fmean(values) if values else -math.inf

        episodes = played()
        if episodes and score(episodes) >= job.bar:
            episodes = min(played(), episodes, key=score)
        random = played(min(settings.episodes, RANDOM_EPISODES), 1.0) if job.with_random else []
        seconds = time.perf_counter() - started
        return EvaluationReport(job, episodes, seconds, self._envs.take_faults(), random)

    def close(self) -> None:
        if self._lent is None:
            self._envs.close()


def play(
    model: Model | None,
    envs: EnvBatch,
    count: int,
    epsilon: float,
    rng: np.random.Generator,
    interrupted: Interrupted = lambda: False,
) -> list[Episode]:
    """`count` whole episodes, or none if interrupted.

    Every episode that begins is played out. Taking the first to end would favour short ones.
    """
    envs.reset()
    playing, act = (
        np.arange(envs.count) < count,
        None if model is None else model.greedy_policy(envs.count),
    )
    to_begin = count - int(playing.sum())
    episodes: list[Episode] = []
    while playing.any():
        if interrupted():
            return []
        seen = {key: values[playing] for key, values in envs.observation.items()}
        action = envs.codec.actions.random(rng, envs.count, envs.observation.get(MASK))
        greedy = rng.random(envs.count) >= epsilon
        if act is not None and epsilon < 1:
            action[playing & greedy] = act(seen, playing, envs.first, envs.reward)[greedy[playing]]
        for episode in envs.step(action, playing).episodes:
            episodes.append(episode)
            playing[episode.env_index] = to_begin > 0
            to_begin -= 1
    return episodes
