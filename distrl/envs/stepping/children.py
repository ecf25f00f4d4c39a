"""Separate envs, each in a child process, which step at the same time."""

import math
import os
import pickle
import selectors
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from distrl.arrays import Array
from distrl.config import usercode
from distrl.envs.source import Env
from distrl.envs.spaces.codec import Codec
from distrl.envs.stepping import child
from distrl.envs.stepping.calls import Answer, Call
from distrl.envs.stepping.leaks import Leaks
from distrl.envs.stepping.restarts import Restarter
from distrl.envs.stepping.steppers import SingleEnvs, StepResults
from distrl.errors import DistrlError, RunError, UserCodeError
from distrl.processes import Child
from distrl.watchdog import SECONDS_TO_MAKE, Watchdog

LOOK_SECONDS = 0.1
"""Between looks for children that are overdue or dead."""
LEAVING_SECONDS = 5.0
"""For a child that has raised, or has a call open, to close its env before it is killed."""
TRANSFER_SECONDS = 10
"""For the rest of a message that has begun."""
FEW_INSTANCES = (
    "If only a few instances can be open at once, set env.max_instances; if only one, "
    "env.exclusive=true. If it needs what your script has set up, set actors.stepping=serial."
)


@dataclass
class _Seat:
    """An env's place, which outlasts its processes."""

    child: Child | None = None
    link: Connection | None = None
    """None while its child is leaving, and until the next has started."""
    deadline: float = math.inf
    """Of the open call, or of the leaving."""
    not_before: float = 0.0
    first_call: Call | None = None
    """Both are for the next child."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """That its env has yet to be given."""
    has_opened: bool = False
    is_lost: bool = False
    """Whether the open call starts an episode in the place of one that was cut."""


class ChildEnvs(SingleEnvs):
    """A child that raises, dies, hangs or leaks is replaced, while the others go on."""

    def __init__(
        self,
        count: int,
        codec: Codec,
        watchdog: Watchdog,
        restarter: Restarter,
        make: Callable[[int], Env],
        timeout: float | None,
        *,
        in_lockstep: bool,
        sends_own: bool,
    ) -> None:
        super().__init__(count, codec, watchdog, restarter)
        self._timeout, self._in_lockstep = timeout or math.inf, in_lockstep
        self._seats, self._is_open = [_Seat() for _ in range(count)], np.zeros(count, bool)
        """Whether each has a call open."""
        self._selector, self._leaks, self._next_look = (
            selectors.DefaultSelector(),
            Leaks(count),
            0.0,
        )
        self._raises, self._awaited = False, np.zeros(count, bool)
        maker = cloudpickle.dumps(make)
        self._setup = tempfile.TemporaryFile()  # noqa: SIM115
        setup = child.Setup(sys.path, sys.argv, usercode.PLACES, maker, codec, sends_own)
        pickle.dump(setup, self._setup)
        self._setup.flush()

    def open(self, count: int) -> None:
        new = [i for i, seat in enumerate(self._seats[:count]) if not seat.has_opened]
        for index in new:
            self._start(index)
        self._wait(np.isin(np.arange(len(self._seats)), new))

    def attempt(self, index: int, call: Call) -> Answer:
        own = np.arange(len(self._seats)) == index
        self._wait(own)
        self._raises = True
        try:
            self._send(index, call)
            self._wait(own)
        finally:
            self._raises = False
        return self.latest[index]

    def step(self, actions: Array, ended: Array, playing: Array) -> StepResults:
        given = self._for_envs(actions)
        for index in (playing & ~self._is_open).nonzero()[0].tolist():
            if not ended[index]:
                self.actions[index] = given[index]
            self._begin(index, Call(None if ended[index] else given[index]))
        if self._in_lockstep:
            self._wait(playing)
            return self._results()
        while playing.any() and self._is_open[playing].all():
            self._listen()
        ready = ~(self._is_open & playing)
        return self._results(None if ready.all() else ready)

    def exchange(self, calls: dict[int, Call]) -> list[int]:
        for index, call in calls.items():
            self._begin(index, call)
            self._awaited[index] = True
        if self._in_lockstep:
            self._wait(self._awaited)
        while self._awaited.any() and self._is_open[self._awaited].all():
            self._listen()
        answered = (self._awaited & ~self._is_open).nonzero()[0]
        self._awaited[answered] = False
        return list(answered.tolist())

    def settle(self) -> None:
        self._wait(self._awaited)
        self._awaited[:] = False
        super().settle()

    def set_attributes(self, attributes: dict[str, Any]) -> None:
        self._attributes |= attributes
        for seat in self._seats:
            seat.attributes |= attributes

    def close(self) -> None:
        try:
            for index, is_open in enumerate(self._is_open.tolist()):
                self._dismiss(index, LEAVING_SECONDS if is_open else self._timeout)
            for seat in self._seats:
                while not self._has_left(seat, LOOK_SECONDS):
                    self._watchdog.step()
        finally:
            for seat in self._seats:
                if seat.child is not None:
                    seat.child.kill()
            self._selector.close()
            self._setup.close()

    def _reset(self, calls: list[Call]) -> None:
        some = np.arange(len(self._seats)) < len(calls)
        self._wait(some)
        self._remade = []
        for index, call in enumerate(calls):
            self._begin(index, call)
        self._wait(some)

    def _begin(self, index: int, call: Call) -> None:
        """A child that leaks is replaced between episodes, if that can wait."""
        if not (why := self._leaks.verdict(index, is_between_episodes=call.action is None)):
            self._send(index, call)
            return
        self.restarter.note(why)
        self._replace(index, self._timeout, call if call.action is None else None)

    def _wait(self, some: Array) -> None:
        while self._is_open[some].any():
            self._listen()

    def _listen(self) -> None:
        with self._watchdog.timing():
            events = self._selector.select(LOOK_SECONDS)
        for key, _ in events:
            self._receive(key.data)
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + LOOK_SECONDS
            for index in self._is_open.nonzero()[0].tolist():
                self._look_at(index, now)
            self._leaks.measure([one.child.process.pid if one.child else 0 for one in self._seats])

    def _look_at(self, index: int, now: float) -> None:
        seat = self._seats[index]
        if seat.link is None:
            if self._has_left(seat) and now >= seat.not_before:
                self._start(index)
        elif seat.link.poll():
            return
        elif seat.child is not None and seat.child.has_exited():
            self._died(index)  # A child of its own holds the socket open.
        elif now > seat.deadline:
            cause = f"the env has not answered within {self._timeout:g} s. Mend it, or raise"
            self._fail(index, UserCodeError(f"{cause} env.step_timeout_seconds."), 0)

    def _start(self, index: int) -> None:
        seat = self._seats[index]
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                    ours.setsockopt(
                        socket.SOL_SOCKET, option, struct.pack("ll", TRANSFER_SECONDS, 0)
                    )
                descriptors = theirs.fileno(), self._setup.fileno()
                seat.child = Child(
                    [*child.COMMAND, *map(str, (*descriptors, index, self.restarter.seed()))],
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    env={"OMP_NUM_THREADS": "1"} | dict(os.environ),
                )
                seat.link = Connection(ours.detach())
        except OSError as error:
            raise RunError(
                f"no process could be started for env {index} ({error.strerror}). Lower "
                "actors.envs_total, or raise that limit with ulimit."
            ) from None
        self._selector.register(seat.link, selectors.EVENT_READ, index)
        self._leaks.forget(index)
        seat.attributes = dict(self._attributes)
        self._send(index, None, SECONDS_TO_MAKE)

    def _send(self, index: int, call: Call | None, grace: float = 0.0) -> None:
        seat = self._seats[index]
        if seat.link is None:  # It has died or left, with no call open.
            self._replace(index, 0, call if call and call.action is None else None)
            return
        request, seat.attributes = child.Request(call, seat.attributes), {}
        seat.deadline, self._is_open[index] = time.monotonic() + self._timeout + grace, True
        try:
            seat.link.send_bytes(cloudpickle.dumps(request))
        except OSError:
            self._died(index)

    def _receive(self, index: int) -> None:
        seat = self._seats[index]
        assert seat.link is not None
        try:
            reply = pickle.loads(seat.link.recv_bytes())
        except (EOFError, OSError):
            self._died(index)
            return
        if isinstance(reply, child.Unmade):
            if not seat.has_opened:
                raise type(reply.error)(f"{reply.error}\n{FEW_INSTANCES}")
            reply = reply.error
        if isinstance(reply, UserCodeError) and not self._raises:
            self._fail(index, reply, LEAVING_SECONDS)
            return
        self._is_open[index], seat.has_opened = False, True
        if isinstance(reply, DistrlError):
            raise reply
        if reply is None and (call := seat.first_call) is not None:
            seat.first_call = None
            self._send(index, call)
            return
        if reply is not None:
            self.latest[index] = reply
            self._leaks.count(index, reply.terminated or reply.truncated)
        if seat.is_lost:
            seat.is_lost = False
            self._remade.append(index)

    def _died(self, index: int) -> None:
        gone = self._seats[index].child
        assert gone is not None
        self._fail(index, UserCodeError(f"the env's process {gone.ending()}."), 0)

    def _fail(self, index: int, error: UserCodeError, leaving_seconds: float) -> None:
        seat = self._seats[index]
        self._dismiss(index, leaving_seconds)
        seat.not_before = time.monotonic() + self.restarter.allow(index, error)
        if self._is_open[index]:  # Otherwise its next call replaces it.
            self._replace(index, leaving_seconds, None)

    def _replace(self, index: int, leaving_seconds: float, reset: Call | None) -> None:
        """Opens a call: the first reset of a new child. With no `reset`, an episode is lost."""
        seat, call = self._seats[index], reset or Call(None)
        self._dismiss(index, leaving_seconds)
        seat.first_call = call._replace(seed=self.restarter.seed()) if call.seed is None else call
        self._is_open[index], seat.is_lost = True, reset is None and seat.has_opened

    def _dismiss(self, index: int, seconds: float) -> None:
        if (seat := self._seats[index]).link is not None:
            self._selector.unregister(seat.link)
            seat.link.close()
            seat.link, seat.deadline = None, time.monotonic() + seconds

    @staticmethod
    def _has_left(seat: _Seat, within_seconds: float = 0.0) -> bool:
        """A licence is free again only then."""
        if seat.child and (
            time.monotonic() >= seat.deadline or seat.child.has_exited(within_seconds)
        ):
            seat.child.kill()
            seat.child = None
        return seat.child is None
