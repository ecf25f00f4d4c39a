"""The program that holds one env in a process of its own. It imports no torch.

Its arguments are the descriptors of its socket and of a file with its `Setup`, the env's index, and
a seed. It answers each `Request` with an `Answer` or an error, and ends when its socket closes.
"""

import atexit
import contextlib
import gc
import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from distrl import seeds
from distrl.config import usercode
from distrl.envs import infos
from distrl.envs.game import TURN
from distrl.envs.source import Env
from distrl.envs.spaces.codec import Codec
from distrl.envs.stepping import calls
from distrl.envs.stepping.records import RELABELED
from distrl.errors import DistrlError, warn
from distrl.handlers import SIGNALS, pass_on

COMMAND = (
    sys.executable,
    "-Pc",
    f"import sys; sys.path.append({str(Path(__file__).parents[3])!r}); "
    f"import {__name__} as child; child.main()",
)


class Setup(NamedTuple):
    import_path: list[str]
    arguments: list[str]
    places: dict[Path, Path]
    maker: bytes
    """A pickled function from an index to an env. Loading it may import the user's code."""
    codec: Codec
    sends_own: bool
    """Whether answers keep the env's own observation and mask."""


class Request(NamedTuple):
    call: calls.Call | None
    """With none, it only makes the env."""
    attributes: dict[str, Any]


class Unmade(NamedTuple):
    """In place of an answer."""

    error: DistrlError


def main() -> None:
    socket, file, index, seed = map(int, sys.argv[1:])
    for descriptor in (socket, file):
        os.set_inheritable(descriptor, False)
    # Slurm signals every process, and this one is closed in good order.
    pass_on(SIGNALS)
    setup: Setup = pickle.loads(os.pread(file, os.fstat(file).st_size, 0))
    sys.path[:], sys.argv[:] = setup.import_path, setup.arguments
    usercode.PLACES.update(setup.places)
    host = _Host(setup, index, seed)
    with contextlib.suppress(EOFError, OSError), Connection(socket) as parent:
        while True:
            parent.send_bytes(host.reply(parent.recv_bytes()))
    host.close()
    os._exit(0)  # A thread of the env's must not keep it.


class _Host:
    def __init__(self, setup: Setup, index: int, seed: int) -> None:
        self._setup, self._index, self._seed, self._pid = setup, index, seed, os.getpid()
        self._env: Env | None = None

    def reply(self, request: bytes) -> bytes:
        try:
            self._env = self._made() if self._env is None else self._env
        except DistrlError as error:
            return pickle.dumps(Unmade(error))
        try:
            with usercode.running("passing values to and from the env's process"):
                return bytes(cloudpickle.dumps(self._answer(self._env, pickle.loads(request))))
        except DistrlError as error:
            return pickle.dumps(error)

    def close(self) -> None:
        try:
            with usercode.running("closing the env"):
                if self._env is not None:
                    self._env.close()
        except DistrlError as error:
            warn(str(error))
        # As at a usual exit, files that it has left open are flushed.
        self._env = None
        atexit._run_exitfuncs()
        gc.collect()
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()

    def _made(self) -> Env:
        with usercode.running("loading the env in a process of its own"):
            make: Callable[[int], Env] = pickle.loads(self._setup.maker)
        seeds.seed_globals(np.random.default_rng(self._seed))
        return make(self._index)

    def _answer(self, env: Env, request: Request) -> calls.Answer | None:
        calls.equip(env, request.attributes)
        if (call := request.call) is None:
            return None
        if call.seed is not None:
            seeds.seed_globals(np.random.default_rng([call.seed, 1]))
        answer = calls.answer(env, self._setup.codec, call, self._pid)
        info = infos.only_numbers(answer.info)
        info |= {key: answer.info[key] for key in (RELABELED, TURN) if key in answer.info}
        if self._setup.sends_own:
            return answer._replace(info=info)
        return answer._replace(info=info, observation=None, own_mask=None)
