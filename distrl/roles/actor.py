"""The actor: steps its envs, one batched forward pass a step, and writes chunks."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from distrl import seeds
from distrl.agent.builder import Q_BEST, Q_TAKEN, Builder
from distrl.arrays import EXTRAS, Array
from distrl.envs.goals import goal_parts
from distrl.envs.stepping.batch import EnvRecipe
from distrl.envs.stepping.records import RELABELED, Episode, Outcome
from distrl.networks.devices import acting_device, arithmetic
from distrl.replay.chunk import STARTS, Chunk, ChunkId, ReturnRule
from distrl.replay.data_spec import Episodes
from distrl.replay.hindsight import RelabeledWriter
from distrl.replay.reward_scale import RewardScale
from distrl.replay.samples import ShardStatus
from distrl.replay.sequences import SequenceWriter
from distrl.replay.writer import ChunkLayout, ChunkWriter
from distrl.roles.messages import Interrupted, RolloutJob, RolloutReport
from distrl.roles.shares import EnvShares
from distrl.roles.weights import Store, WeightsReceiver
from distrl.watchdog import Stopwatch

Insert = Callable[[Chunk, Array | None], ShardStatus | None]
"""Puts a chunk, with its first priorities, into a shard. None if that has died at the run's end."""


@dataclass(frozen=True)
class ActorSpec:
    agent: Builder
    recipe: EnvRecipe
    shares: EnvShares
    layout: ChunkLayout
    priority_epsilon: float
    precision: str
    seed: int
    evaluator_index: int | None = None
    """The `actor_index` of the evaluator's envs. Actors that join later pass over it."""
    device: str = "cpu"
    lends_envs: bool = False
    """Whether the evaluator plays in them too, between the actor's episodes."""

    @property
    def envs(self) -> int:
        """The most that an actor has."""
        return self.shares.most

    @property
    def must_end(self) -> bool:
        """Whether episodes are cut off, in an env that has no limit."""
        return bool(self.agent.data_spec.whole_episodes or self.recipe.hindsight or self.lends_envs)


class Actor:
    """Call `play` for each rollout, `finish` after the last, and `close` whatever happens."""

    def __init__(
        self,
        spec: ActorSpec,
        index: int,
        store: Store,
        insert: Insert,
        stopwatch: Stopwatch,
        restart: int = 0,
    ) -> None:
        self._spec, self._index, self._insert = spec, index, insert
        stream = seeds.stream(spec.seed, seeds.Role.ACTOR, index, restart)
        (env_rng, acting_rng, globals_rng), envs = stream.spawn(3), spec.shares.of(index)
        self._model = model = spec.agent.model(acting_device(spec.device), only_acts=True)
        model.use_precision(spec.precision, envs)
        self.behaviour = spec.agent.behaviour(model, envs, acting_rng)
        self._receiver = WeightsReceiver(model.receive, store, only_acts=True)
        self._writer = (SequenceWriter if spec.layout.sequences else ChunkWriter)(
            spec.layout, envs, index, restart
        )
        self._copies = None
        if spec.recipe.hindsight:
            first_id, goals = ChunkId(index, restart, 0).of_copies(), goal_parts(spec.recipe.codec)
            self._copies = RelabeledWriter(spec.layout, goals, envs, first_id)
        # The behaviour policy has seeded torch.
        seeds.seed_globals(globals_rng, with_torch=False)
        self.plays_whole_episodes = spec.recipe.source.settings.exclusive or isinstance(
            spec.agent.data_spec.rounds, Episodes
        )
        """If so, a rollout begins with a reset, and must not be cut short but to stop the run."""
        is_past_evaluator = spec.evaluator_index is not None and index >= spec.evaluator_index
        self.envs = spec.recipe.open(
            envs,
            env_rng,
            actor_index=index + is_past_evaluator,
            must_end=spec.must_end,
            stopwatch=stopwatch,
        )
        self.in_episodes, self._times_set = False, dict[str, int]()

    def play(
        self, rollout: RolloutJob, interrupted: Interrupted, to_the_end: bool = False
    ) -> RolloutReport:
        """With `to_the_end`, it plays its episodes out, which leaves its envs free."""
        started, to_the_end = time.perf_counter(), to_the_end or self.plays_whole_episodes
        self._receiver.follow(rollout.weights, may_lag=self._spec.agent.data_spec.rounds is None)
        self.behaviour.follow(rollout.position)
        for name, (value, times) in rollout.env_attributes.items():
            if self._times_set.get(name) != times:
                self._times_set[name] = times
                self.envs.set_attributes({name: value})
        envs, steps, episodes = self.envs, 0, list[Episode]()
        if not self.in_episodes:
            envs.reset()
            self.in_episodes = True
        playing = np.ones(envs.count, bool)
        with arithmetic(self._model.device, self._spec.precision):
            while True:
                outcome = self._step(playing)
                steps += int(np.count_nonzero(outcome.stepped))
                episodes += outcome.episodes
                if steps >= rollout.steps:
                    ended = outcome.terminated | outcome.truncated | envs.ended
                    if not (playing := playing & ~ended & to_the_end).any():
                        break
                if interrupted():
                    break
        if to_the_end:
            self._leave_episodes()
        return self._report(steps, episodes, started)

    def finish(self) -> RolloutReport:
        """Sends the steps that still wait for the rest of their window, with what they have."""
        started = time.perf_counter()
        self._leave_episodes()
        if isinstance(self._writer, SequenceWriter):
            self._writer.is_ending = True
        return self._report(0, [], started)

    def close(self) -> None:
        self.envs.close()

    def _step(self, playing: Array) -> Outcome:
        frames = self.envs.frames
        action, columns = self._act()
        outcome = self.envs.step(action, playing)
        self._writer.append(frames, action, columns, outcome)
        if (last := self.envs.last) is not None:
            # Only a truncated episode needs the value of its last observation.
            values = (
                self.behaviour.peek(last.observation, outcome.reward)
                if outcome.truncated.any()
                else columns
            )
            self._writer.append(last.frames, action, values, Outcome.idle(len(action)), last.envs)
        if self._copies is not None:
            self._copies.append(frames, action, columns, outcome.stepped)
            for env, *_ in outcome.episodes:
                self._copies.add(env, self.envs.info(env)[RELABELED], self.envs.frames)
        return outcome

    def _act(self) -> tuple[Array, dict[str, Array]]:
        envs = self.envs
        action, columns, state = self.behaviour.act(envs.observation, envs.first, envs.reward)
        if isinstance(self._writer, SequenceWriter):
            self._writer.state = state
        return action, columns

    def _leave_episodes(self) -> None:
        """Records what each env shows as its episode's last observation."""
        if self.in_episodes:
            action, columns = self._act()
            idle = Outcome.idle(self.envs.count)
            self._writer.append(self.envs.frames, action, columns, idle)
            if self._copies is not None:
                self._copies.append(self.envs.frames, action, columns, idle.stepped)
            self.in_episodes = False

    def _report(self, steps: int, episodes: list[Episode], started: float) -> RolloutReport:
        shard, data_spec = None, self._spec.agent.data_spec
        chunk = self._writer.cut(self.envs.frames) if data_spec.rollouts else self._writer.flush()
        if chunk is not None and data_spec.replay:
            priorities, rule = None, data_spec.rule
            if (
                Q_TAKEN in chunk.columns
                and not data_spec.sequences
                and (scale := self._model.reward_scale).is_chosen
            ):
                priorities = np.abs(first_errors(chunk, rule, scale)) + self._spec.priority_epsilon
            shard = self._send(chunk, priorities)
            chunk = dataclasses.replace(chunk, frames={}) if data_spec.queue else None
        shards = [shard] if shard else []
        # The actor's values are those of the old goal, so copies get the highest priority so far.
        if self._copies and (copies := self._copies.flush()):
            shards += filter(None, [self._send(copies, None)])
        seconds = time.perf_counter() - started
        return RolloutReport(
            self._index,
            steps,
            episodes,
            self._receiver.version,
            seconds,
            shards,
            chunk,
            self.envs.take_faults(),
        )

    def _send(self, chunk: Chunk, priorities: Array | None) -> ShardStatus | None:
        kept = STARTS, self._spec.agent.data_spec.rule.bootstrap
        needed = {k: v for k, v in chunk.columns.items() if k in kept or k.startswith(EXTRAS)}
        return self._insert(dataclasses.replace(chunk, columns=needed), priorities)


def first_errors(chunk: Chunk, rule: ReturnRule, scale: RewardScale) -> Array:
    """The TD error of each owned step, from the values that were computed while acting."""
    row, length, reward, discount = rule.windows(chunk)
    taken, best = chunk.columns[Q_TAKEN][row], chunk.columns[Q_BEST][row + length]
    if rule.bootstrap is not None:  # Values that enter returns are in the env's units.
        return np.asarray(scale.factor * (reward - taken))
    return np.asarray(scale.rewards(reward, discount) + discount * best - taken)
