"""The actor: steps its rows, one batched forward pass a step, and writes chunks."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from distrl import seeds
from distrl.agent.acting import Behaviour, Decision
from distrl.agent.builder import Builder
from distrl.arrays import Array, Observation
from distrl.config.values import Position
from distrl.envs.goals import goal_parts
from distrl.envs.players.games import Games
from distrl.envs.players.rows import PlayerRows
from distrl.envs.recipe import EnvRecipe
from distrl.envs.stepping.records import Episode, Outcome
from distrl.envs.stepping.rows import Rows
from distrl.envs.trial import neighbours
from distrl.networks.devices import acting_device, arithmetic
from distrl.replay.chunk import Chunk, ChunkId
from distrl.replay.flow.control import RolloutReport
from distrl.replay.hindsight import RelabeledWriter
from distrl.replay.ranges import Ranges
from distrl.replay.samples import ShardStatus
from distrl.replay.writer import ChunkLayout, Writer
from distrl.roles.messages import Interrupted, RolloutJob
from distrl.roles.opponents import Pool, Share, Sparring
from distrl.roles.shares import EnvShares
from distrl.roles.weights import Store, WeightsReceiver
from distrl.watchdog import Watchdog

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
    opponents: Sequence[Share] = ()
    latest_share: float = 1.0
    """Both are for several teams."""

    @property
    def rows_each(self) -> int:
        """For each env."""
        return players.team_size if (players := self.recipe.codec.players) else 1

    @property
    def envs(self) -> int:
        """The most that an actor has."""
        return self.shares.most

    @property
    def must_end(self) -> bool:
        """Whether episodes are cut off, in an env that has no limit."""
        is_waited_for = self.lends_envs or self.opponents  # A game may go on without its learners.
        return bool(self.layout.n_step is None or self.recipe.hindsight or is_waited_for)

    def open(
        self, index: int, store: Store, insert: Insert, watchdog: Watchdog, restart: int = 0
    ) -> "Actor":
        """Makes an actor's parts, in its own process."""
        stream = seeds.stream(self.seed, seeds.Role.ACTOR, index, restart)
        (env_rng, acting_rng, globals_rng), envs = stream.spawn(3), self.shares.of(index)
        model = self.agent.model(acting_device(self.device), only_acts=True)
        model.use_precision(self.precision, envs)
        behaviour = self.agent.behaviour(model, envs * self.rows_each, acting_rng)
        writer = self.agent.data.writer(self.layout, envs * self.rows_each, index, restart)
        if self.recipe.hindsight:
            first_id, goals = ChunkId(index, restart, 0).of_copies(), goal_parts(self.recipe.codec)
            writer = RelabeledWriter(writer, self.layout, goals, first_id)
        # The behaviour policy has seeded torch.
        seeds.seed_globals(globals_rng, with_torch=False)
        is_past_evaluator = self.evaluator_index is not None and index >= self.evaluator_index
        rows = self.recipe.open(
            envs,
            env_rng,
            actor_index=index + is_past_evaluator,
            must_end=self.must_end,
            watchdog=watchdog,
            singly=self.lends_envs,
        )
        if not (index or restart):
            neighbours.require_apart(self.recipe, rows)
        if self.recipe.codec.players is None:
            return Actor(self, index, rows, behaviour, writer, store, insert)
        pool = Pool(self.agent, store, model.device)
        sparring = (
            Sparring(self.opponents, self.latest_share, pool, env_rng) if self.opponents else None
        )
        games = Games(rows.singles, env_rng, self.recipe.source.settings.summed_info)
        players = PlayerRows(games, sparring, env_rng, self.recipe.recorded)
        return Actor(self, index, players, behaviour, writer, store, insert, sparring)


class Actor:
    """Call `play` for each rollout, `finish` after the last, and `close` whatever happens.

    A rollout is a number of finished steps, from whichever rows give them. A step that is still
    open at its end goes into the next, with what was recorded when its action was chosen.
    """

    def __init__(
        self,
        spec: ActorSpec,
        index: int,
        rows: Rows,
        behaviour: Behaviour,
        writer: Writer,
        store: Store,
        insert: Insert,
        sparring: Sparring | None = None,
    ) -> None:
        self._spec, self._index, self._insert, self._sparring = spec, index, insert, sparring
        self.rows, self.behaviour, self._writer = rows, behaviour, writer
        self._receiver = WeightsReceiver(behaviour.model.receive, store, only_acts=True)
        self.in_episodes, self._times_set = False, dict[str, int]()
        self._decision: Decision | None = None

    def play(self, rollout: RolloutJob, interrupted: Interrupted) -> RolloutReport:
        started, rows, worked = time.perf_counter(), self.rows, time.thread_time()
        self._receiver.follow(rollout.weights, rollout.may_lag)
        steps, episodes_before, *envs = rollout.position
        self.behaviour.follow(
            Position(steps, episodes_before, *(n * self._spec.rows_each for n in envs))
        )
        if self._sparring is not None:
            version = self._receiver.version
            self._sparring.follow(rollout.weights, rollout.may_lag, self.behaviour.model, version)
        for name, (value, times) in rollout.env_attributes.items():
            if self._times_set.get(name) != times:
                self._times_set[name] = times
                rows.set_attributes({name: value})
        if not self.in_episodes:
            rows.reset()
            self.in_episodes = True
        playing, steps, episodes = np.ones(rows.count, bool), 0, list[Episode]()
        with arithmetic(self.behaviour.model.device, self._spec.precision):
            while True:
                outcome = self._step(playing)
                steps += int(np.count_nonzero(outcome.stepped))
                episodes += outcome.episodes
                if steps >= rollout.steps:
                    ended = outcome.terminated | outcome.truncated | rows.ended
                    if not (playing := playing & ~ended & rollout.to_the_end).any():
                        break
                if interrupted():
                    break
        if rollout.to_the_end:
            self._leave_episodes()
        waited = time.perf_counter() - started - (time.thread_time() - worked)
        report = self._report(steps, episodes, started)
        return replace(report, waited=waited) if self._spec.recipe.waiting_seconds else report

    def finish(self) -> RolloutReport:
        """Sends the steps that still wait for the rest of their window, with what they have."""
        started = time.perf_counter()
        self._leave_episodes()
        return self._report(0, [], started, is_last=True)

    def close(self) -> None:
        self.rows.close()

    def _step(self, playing: Array) -> Outcome:
        rows, frames, (action, columns) = self.rows, self.rows.frames, self._decide()
        outcome = rows.step(action, playing)
        self._write(frames, action, columns, outcome, rows.answered)
        if (last := rows.last) is not None:
            if outcome.truncated.any():  # Only then does a last observation's value count.
                _, columns = self.behaviour.peek(last.observation, outcome.reward)
            self._write(last.frames, action, columns, Outcome.idle(rows.count), last.envs)
        return outcome

    def _write(
        self,
        frames: Observation,
        action: Array,
        columns: dict[str, Array],
        outcome: Outcome,
        only: Array | None = None,
    ) -> None:
        columns = self._spec.agent.data.with_info(columns, outcome)
        self._writer.append(frames, action, columns, outcome, only)

    def _decide(self) -> Decision:
        """For all rows. One with a step open keeps the decision that it has."""
        rows, ready = self.rows, self.rows.ready
        action, columns = self.behaviour.act(rows.observation, rows.first, rows.reward, ready)
        if ready is not None:
            old_action, old = self._decision or self.behaviour.peek(rows.observation, rows.reward)
            action = _merged(old_action, ready, action)
            columns = {name: _merged(old[name], ready, new) for name, new in columns.items()}
        self._decision = action, columns
        return self._decision

    def _leave_episodes(self) -> None:
        """Records what each row shows as its episode's last observation."""
        if self.in_episodes:
            self._write(self.rows.frames, *self._decide(), Outcome.idle(self.rows.count))
            self.in_episodes = False

    def _report(
        self, steps: int, episodes: list[Episode], started: float, is_last: bool = False
    ) -> RolloutReport:
        agent, shards, queued = self._spec.agent, list[ShardStatus](), None
        ranges = Ranges()
        for chunk in self._writer.take(self.rows.frames, is_last):
            ranges.see(chunk, agent.spec.codec)
            sent = agent.data.deliver(chunk, agent.rule, self.behaviour.model.reward_scale)
            errors, queued = sent.errors, sent.queued or queued
            priorities = None if errors is None else np.abs(errors) + self._spec.priority_epsilon
            if sent.stored and (status := self._insert(sent.stored, priorities)):
                shards.append(status)
        seconds, version = time.perf_counter() - started, self._receiver.version
        faults = self.rows.take_faults()
        return RolloutReport(
            self._index, steps, episodes, version, seconds, shards, queued, faults, ranges
        )


def _merged(old: Array, some: Array, new: Array) -> Array:
    merged = old.copy()
    merged[some] = new
    return merged
