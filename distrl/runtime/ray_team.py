"""One set of roles on Ray: starting them, replacing those that fail, and ending them.

The learner and the coordinator cannot be replaced alone, since versions and counters would go
backwards. When one fails the team ends, and the next starts from the last checkpoint.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from distrl import machine
from distrl.checkpoints.archive import ShardGone
from distrl.checkpoints.shelf import Checkpoint
from distrl.errors import DistrlError, RunError, UserCodeError
from distrl.plan import Plan
from distrl.replay.samples import ShardStatus
from distrl.roles.messages import Snapshot
from distrl.runs.recorder import Process, Recorder
from distrl.runs.saver import Saver
from distrl.runtime import ray_services, ray_start, ray_workers
from distrl.runtime.budget import Budget
from distrl.runtime.ray_links import SECONDS_TO_ANSWER, ObjectStore
from distrl.runtime.ray_members import Member, as_failure, first_cause
from distrl.runtime.ray_services import Orders

SECONDS_TO_START = 120.0
"""For the learner, the coordinator and the shards."""
SECONDS_TO_CLOSE = 5.0
"""For actors to send their steps and close their envs, when the run is cut short."""
SILENCE_BEYOND_STEP = 20.0
"""A step that holds the GIL silences its process, so that has the step's limit and this more."""
NICENESS = {"learner": 0, "coordinator": 5, "replay": 5, "actor": 10, "evaluator": 15}
"""When cores are short the learner goes first, since the others wait for it."""
PLAYERS = ("actor", "evaluator")


class Setback(Exception):
    """The learner or the coordinator is lost."""

    def __init__(self, name: str, cause: str) -> None:
        self.name, self.cause = name, cause


class Team:
    def __init__(
        self, plan: Plan, recorder: Recorder, budget: Budget, logs: Path, start: Checkpoint
    ) -> None:
        self._plan, self._recorder, self._budget, self._logs = plan, recorder, budget, logs
        self._store, self._life = ObjectStore(), recorder.new_life()
        self._saver = Saver(plan, recorder, start, self._call_shard, in_background=True)
        self._members: dict[tuple[str, int], Member] = {}
        self._restores: dict[Future[list[ShardStatus]], list[Member]] = {}
        self._latest, self._polled = Snapshot(), time.monotonic()
        self._is_ending = self._is_restored = False

        self._learner = self._spawn("learner", 0, self._life, ray_services.WorkerProcess)
        self._coordinator = self._spawn(
            "coordinator",
            0,
            self._life,
            ray_services.CoordinatorProcess,
            plan.coordinator,
            start.coordinator,
        )
        for index in range(plan.coordinator.shards):
            self._spawn_shard(index, self._life)
        self._set_to_work(self._learner, ray_workers.learn, plan.learner, [start.learner])
        self._fill_places()
        self._list_processes()

    def run(self) -> Setback | None:
        """Returns when the run is over and saved, or has had a setback. Raises if it fails."""
        try:
            self._supervise()
            self._save_last()
        except Setback as setback:
            self._let_players_close()
            return setback
        except KeyboardInterrupt:
            raise
        except BaseException:
            with contextlib.suppress(Setback, DistrlError):
                self._wind_down("failure")
                self._save_last()
            raise
        finally:
            for member in self._members.values():
                ray.kill(member.handle)
            self._saver.close()
        return None

    def _supervise(self) -> None:
        while not self._recorder.stop_request:
            self._watch()
            is_idle = not self._working()
            if is_idle or self._recorder.due:
                self._poll()
            if is_idle and not self._working():
                return
        self._wind_down(self._recorder.stop_request)

    def _wind_down(self, reason: str) -> None:
        """Tells the roles to stop, and waits a little for players and longer for the learner."""
        self._is_ending, started = True, time.monotonic()
        self._coordinator.handle.stop.remote(reason)
        while working := self._working():
            learns = self._learner in working and self._latest.latest is not None
            if time.monotonic() - started > (SECONDS_TO_ANSWER if learns else SECONDS_TO_CLOSE):
                break
            # A signal may have hit an env's child too. That is no reason not to save.
            with contextlib.suppress(DistrlError):
                self._watch()

    def _let_players_close(self) -> None:
        self._coordinator.handle.stop.remote("setback")
        if calls := [one.call for one in self._working() if one.role in PLAYERS and one.is_ready]:
            ray.wait(calls, num_returns=len(calls), timeout=SECONDS_TO_CLOSE)

    def _save_last(self) -> None:
        if self._coordinator.entering is None:
            snapshot, _ = self._ask_coordinator("snapshot", Orders(final=True))
            with self._using_weights():
                try:
                    self._recorder.record(snapshot, self._store, final=True)
                finally:
                    self._saver.finish(snapshot.saved, self._store)

    def _working(self) -> list[Member]:
        """The workers whose loops have not ended."""
        return [
            member
            for member in self._members.values()
            if member.call is not None and member.role != "replay"
        ]

    def _watch(self) -> None:
        """Waits a moment for a process to start, end, answer or fail."""
        calls = {
            call: member
            for member in self._members.values()
            if (call := member.entering or member.call) is not None
        }
        for call in ray.wait(list(calls), timeout=0.05 if self._restores else 0.2)[0]:
            if self._recorder.stop_request and not self._is_ending:
                return
            member = calls[call]
            try:
                result = ray.get(call)
            except RayError as error:
                self._failed(member, error)
                continue
            if member.entering is None:
                member.call, member.silence = None, 0.0
            else:
                member.entering, (member.pid, member.node) = None, result
                self._recorder.log.info("%s is process %d on %s", member.name, *result)
                self._list_processes()
        if not self._is_ending:
            self._tend_restores()

    def _poll(self) -> None:
        """The driver's work of each second."""
        self._require_starts()
        if self._coordinator.entering is not None:
            return
        retired = [one for one in self._members.values() if one.role == "actor" and not one.call]
        saver = self._saver
        orders = Orders(saver.takes_checkpoint(), saver.is_behind(self._latest.shards))
        self._latest, heard = self._ask_coordinator("snapshot", orders)
        with self._using_weights():
            self._recorder.record(self._latest, self._store)
            saver.follow(self._latest, self._store)
        self._check_pulses(heard)
        for member in () if self._latest.stop_reason else retired:
            self._remove(member)
        self._fill_places()

    def _ask_coordinator(self, method: str, *arguments: Any) -> Any:
        try:
            call = getattr(self._coordinator.handle, method).remote(*arguments)
            return ray.get(call, timeout=SECONDS_TO_ANSWER)
        except RayError as error:
            raise self._lost(self._coordinator, error) from None

    @contextlib.contextmanager
    def _using_weights(self) -> Iterator[None]:
        """They are the learner's objects, and die with it."""
        try:
            yield
        except RayError as error:
            raise self._lost(self._learner, error) from None

    def _lost(self, member: Member, error: RayError) -> Exception:
        self._log_failure(member, error)
        if not isinstance(cause := first_cause(error), RayError):
            return as_failure(cause, member)
        return Setback(member.name, member.death(cause))

    def _failed(self, member: Member, error: RayError) -> None:
        cause, member.call, member.entering = first_cause(error), None, None
        if isinstance(cause, RayError) and cause is not error:
            # It has only met another's death. The coordinator's or the learner's goes first.
            self._ask_coordinator("count_shards")
            if self._learner.call and ray.wait([self._learner.call], timeout=2)[0]:
                with self._using_weights():
                    ray.get(self._learner.call)
        if member in (self._learner, self._coordinator):
            raise self._lost(member, error)
        self._log_failure(member, error)
        # Making an env may fail while the one that was killed still holds its port or device.
        may_pass = isinstance(cause, UserCodeError) and member.restart != self._life
        if not isinstance(cause, RayError) and not may_pass:
            raise as_failure(cause, member)
        self._replace(member, str(cause) if may_pass else member.death(cause))

    def _check_pulses(self, heard: dict[tuple[str, int, int], str | None]) -> None:
        elapsed, self._polled = min(2.0, time.monotonic() - self._polled), time.monotonic()
        step_limit = self._plan.config.env.step_timeout_seconds or float("inf")
        for member in list(self._members.values()):
            if member.key in heard:
                member.is_ready, member.silence = True, 0.0
            elif member.role == "replay" and member.call is None:
                member.call = member.handle.call.remote("status")
            elif member.call is not None and member.is_ready:
                member.silence += elapsed
            limit = (
                step_limit + SILENCE_BEYOND_STEP if member.role in PLAYERS else SECONDS_TO_ANSWER
            )
            if trouble := heard.get(member.key):
                self._replace(member, f"in {member.name}, {trouble}")
            elif member.silence > limit:
                cause = member.death(ray.exceptions.GetTimeoutError())
                if member is self._learner:
                    raise Setback(member.name, cause)
                self._replace(member, cause)

    def _replace(self, member: Member, cause: str) -> None:
        self._remove(member)
        if self._is_ending:
            return
        if member.role == "replay" and not self._is_restored:
            raise Setback(member.name, cause)
        self._budget.spend(member.name, cause)
        self._recorder.restarts += 1
        headline = cause.partition("\n")[0].removesuffix(" It is here:")
        self._recorder.log.alert(
            f"{headline} It is being replaced.", cause if "\n" in cause else ""
        )
        if member.role == "replay":
            self._spawn_shard(member.index, self._recorder.new_life())
        else:
            self._spawn_player(member.index, self._recorder.new_life(), member.role)

    def _remove(self, member: Member) -> None:
        ray.kill(member.handle)
        self._coordinator.handle.dismiss.remote(member.key)
        del self._members[member.role, member.index]
        self._list_processes()

    def _fill_places(self) -> None:
        """A few actors start at a time, and the evaluator last, so that learning begins sooner."""
        plan, members = self._plan, self._members
        if not self._latest.stop_reason:
            starting = sum(one.role == "actor" and not one.is_ready for one in members.values())
            vacant = [i for i in range(plan.coordinator.actors) if ("actor", i) not in members]
            for index in vacant[: max(0, 2 * machine.cores() - starting)]:
                self._spawn_player(index, self._life, "actor")
        is_needed = self._latest.env_steps or self._latest.stop_reason
        if plan.has_evaluator_process and is_needed and ("evaluator", 0) not in members:
            self._spawn_player(0, self._life, "evaluator")

    def _tend_restores(self) -> None:
        """Restores shards once their processes are up, and then tells the others of them."""
        shards = [member for member in self._members.values() if member.role == "replay"]
        if not self._is_restored:
            if not self._restores and not any(shard.entering for shard in shards):
                self._restores[self._saver.restore()] = shards
        else:
            under_way = {shard for some in self._restores.values() for shard in some}
            for shard in shards:
                if not (shard.is_ready or shard.entering or shard in under_way):
                    self._restores[self._saver.restore(shard.index)] = [shard]
        for restore in [restore for restore in self._restores if restore.done()]:
            filled = self._restores.pop(restore)
            with contextlib.suppress(ShardGone):  # Its ping will fail too.
                for shard, status in zip(filled, restore.result(), strict=True):
                    shard.is_ready = True
                    self._coordinator.handle.offer_shard.remote(shard.handle, status)
                self._is_restored = True

    def _call_shard(self, index: int, method: str, *arguments: Any) -> Any:
        """For the saver's thread. A shard gives no backlog until it holds what was saved."""
        shard = self._members.get(("replay", index))
        if shard is None or shard.entering or (method == "backlog") != shard.is_ready:
            raise ShardGone
        try:
            return ray.get(shard.handle.call.remote(method, *arguments), timeout=SECONDS_TO_ANSWER)
        except RayError as error:
            cause = first_cause(error)
            raise (ShardGone if isinstance(cause, RayError) else as_failure(cause, shard)) from None

    def _spawn_shard(self, index: int, restart: int) -> None:
        shard = self._spawn("replay", index, restart, ray_services.ShardProcess)
        shard.call = shard.handle.start.remote(
            self._plan.shard(index, self._recorder.path, restart)
        )

    def _spawn_player(self, index: int, restart: int, role: str) -> None:
        plan, member = self._plan, self._spawn(role, index, restart, ray_services.WorkerProcess)
        if role == "evaluator":
            self._set_to_work(member, ray_workers.evaluate, plan.evaluator)
        else:
            evaluation = plan.evaluator if plan.coordinator.actor_evaluates else None
            self._set_to_work(member, ray_workers.act, plan.actor, evaluation)

    def _set_to_work(self, member: Member, loop: Any, *arguments: Any) -> None:
        member.call = member.handle.run.remote(
            loop, member.key, self._coordinator.handle, *arguments
        )

    def _spawn(self, role: str, index: int, restart: int, kind: type, *arguments: Any) -> Member:
        options: dict[str, Any] = {"num_cpus": 0}
        if role == "learner" and self._plan.learner.device != "cpu":
            options["num_gpus"] = self._plan.config.learner.gpu_fraction
        if role == "coordinator":
            options["max_concurrency"] = 2**16
        handle: Any = ray.remote(kind).options(**options).remote(*arguments)
        entering = handle.enter.remote(ray_start.usual_environment(), NICENESS[role])
        self._members[role, index] = Member(role, index, restart, handle, entering)
        return self._members[role, index]

    def _require_starts(self) -> None:
        for member in self._members.values():
            if member.entering and time.monotonic() - member.born > SECONDS_TO_START:
                raise RunError(
                    f"{member.name} has not started in two minutes. Is the machine overloaded? "
                    "Lower actors.count, or set runtime=inline."
                )

    def _list_processes(self) -> None:
        self._recorder.processes = [
            Process("driver", 0, os.getpid(), socket.gethostname()),
            *(Process(m.role, m.index, m.pid, m.node) for m in self._members.values() if m.pid),
        ]

    def _log_failure(self, member: Member, error: RayError) -> None:
        output = member.last_output(self._logs)
        self._recorder.log.error("a call to %s failed:\n%s\n%s", member.name, error, output)
