"""Separate envs in this process, which take turns."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from distrl.arrays import Array
from distrl.config import usercode
from distrl.envs.source import Env
from distrl.envs.spaces.codec import Codec
from distrl.envs.stepping.calls import Answer, Call, answer, equip
from distrl.envs.stepping.restarts import Restarter
from distrl.envs.stepping.steppers import SingleEnvs, StepResults
from distrl.errors import UserCodeError
from distrl.watchdog import Watchdog

ONE_EACH = (
    "If a process can hold only one, set actors.stepping=processes. If the machine can hold only "
    "a few, set env.max_instances; if only one, env.exclusive=true."
)


class SerialEnvs(SingleEnvs):
    def __init__(
        self,
        count: int,
        codec: Codec,
        watchdog: Watchdog,
        restarter: Restarter,
        make: Callable[[int], Env],
        made: tuple[Env, ...] = (),
    ) -> None:
        super().__init__(count, codec, watchdog, restarter)
        self._make, self._envs, self._pid = make, list(made), os.getpid()

    def open(self, count: int) -> None:
        for index in range(len(self._envs), count):
            try:
                self._envs.append(self._make(index))
            except UserCodeError as error:
                advice = f"\nThis process already had an instance. {ONE_EACH}"
                raise UserCodeError(f"{error}{advice if index else ''}") from None
            equip(self._envs[index], self._attributes)

    def attempt(self, index: int, call: Call) -> Answer:
        self._watchdog.enter_env()
        try:
            return answer(self._envs[index], self.codec, call, self._pid)
        finally:
            self._watchdog.leave_env()

    def step(self, actions: Array, ended: Array, playing: Array) -> StepResults:
        self.actions = given = self._for_envs(actions)
        for index, (over, on) in enumerate(zip(ended.tolist(), playing.tolist(), strict=True)):
            if on:
                self._call(index, Call(None if over else given[index]))
        return self._results()

    def exchange(self, calls: dict[int, Call]) -> list[int]:
        for index, call in calls.items():
            self._call(index, call)
        return sorted(calls)

    def set_attributes(self, attributes: dict[str, Any]) -> None:
        self._attributes |= attributes
        for env in self._envs:
            equip(env, attributes)

    def close(self) -> None:
        with usercode.running("closing the env"), contextlib.ExitStack() as all_of_them:
            for env in self._envs:
                all_of_them.callback(self._watchdog.timing()(env.close))

    def _reset(self, calls: list[Call]) -> None:
        for index, call in enumerate(calls):
            self._call(index, call)

    def _call(self, index: int, call: Call) -> None:
        try:
            self.latest[index] = self.attempt(index, call)
        except UserCodeError as error:
            self._remade.append(index)
            remake = functools.partial(self._remake, index)
            self.latest[index] = self.restarter.restart(index, error, remake)

    def _remake(self, index: int, seed: int) -> Answer:
        with contextlib.suppress(Exception, SystemExit), self._watchdog.timing():
            self._envs[index].close()
        self._envs[index] = self._make(index)
        equip(self._envs[index], self._attributes)
        return self.attempt(index, Call(None, seed))
