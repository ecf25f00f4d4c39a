"""Running functions of tensors eagerly at first, and from a tape once that is known to be safe."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from distrl.arrays import Array
from distrl.networks.devices import as_tensor
from distrl.networks.graphs import unvalidated_distributions
from distrl.networks.tape import purity
from distrl.networks.tape.program import Program
from distrl.networks.tape.recorder import Recorder

EAGER_CALLS = 32
"""Before a function is first recorded. A recording takes about as long as so many."""


class Accelerator:
    """For the functions that work on some modules, which are its `roots`.

    A tape freezes whatever Python decided. So it is kept only if the function changed nothing but
    tensors, and read no tensor's value. It is dropped if anything else changes what Python sees.
    """

    def __init__(self, *roots: object) -> None:
        self._roots, self._functions = list(roots), list[Taped]()
        self._state: list[object] | None = None
        """What Python saw when the tapes were made."""

    def taped(self, function: Callable[[Any], Any]) -> "Taped":
        self._functions.append(Taped(self, function))
        return self._functions[-1]

    def verify(self) -> None:
        """Call it after any other code that may have changed the modules has run."""
        if self._state is not None and not self._is_unchanged(self._state):
            self._state = None
            for one in self._functions:
                one.forget()

    def _is_unchanged(self, state: list[object]) -> bool:
        try:
            return purity.is_same(state, purity.state_of(self._roots))
        except purity.Impure:
            return False


class Taped:
    """Takes tensors or arrays in tuples and dicts. A replay overwrites the last one's results."""

    def __init__(self, owner: Accelerator, function: Callable[[Any], Any]) -> None:
        self._owner, self._function = owner, function
        self._program: Program | None = None
        self._inputs: list[Array] = []
        self._shapes: list[tuple[int, ...]] = []
        self._seen: purity.Watch | None = None
        self._pause = self._wait = EAGER_CALLS
        self.why_eager: str | None = None
        """Why the latest recording was not kept, as a clause."""

    @property
    def replays(self) -> bool:
        return self._program is not None

    def __call__(self, given: Any) -> Any:
        if self._program is not None:
            arrays = [one if type(one) is np.ndarray else one.numpy() for one in _leaves(given)]
            if [one.shape for one in arrays] == self._shapes:
                for fixed, array in zip(self._inputs, arrays, strict=True):
                    fixed[...] = array
                return self._program.run()
        self._wait -= 1
        if self._wait < 0 and self._program is None and purity.can_watch():
            return self._record(given)
        result = self._function(_as_tensors(given))
        self._owner.verify()
        return result

    def forget(self) -> None:
        """It tries again ever more seldom, since a function may only have been starting up."""
        self._pause *= 4
        self._program, self._seen, self._wait = None, None, self._pause

    def _record(self, given: Any) -> Any:
        """The first of two calls shows which of the user's code runs, and so what that can see."""
        owner, fixed = self._owner, tree_map_only(Tensor, _copy, _as_tensors(given))
        before = None
        try:
            if not all(isinstance(one, Tensor) and one.is_cpu for one in _leaves(fixed)):
                raise purity.Impure("it is not given plain tensors on the CPU")
            inputs = [one.numpy() for one in _leaves(fixed)]
            if self._seen is not None:
                owner.verify()
                owner._roots += self._seen.roots(but=owner._roots)
                before = purity.state_of(owner._roots)
        except (purity.Impure, TypeError) as why:
            self._refuse(str(why))
            return self(given)
        with (
            unvalidated_distributions(),
            purity.Watch() as watch,
            Recorder(watch, _leaves(fixed), bool(before)) as tape,
        ):
            result = self._function(fixed)
        if watch.why_impure:
            self._refuse(watch.why_impure)
        elif before is None or self._seen is None:
            self._seen = watch
        elif watch.codes != self._seen.codes or not owner._is_unchanged(before):
            self._refuse("it changes what Python sees")
        else:
            self._program, self.why_eager, owner._state = Program(tape, result), None, before
            self._inputs, self._shapes = inputs, [one.shape for one in inputs]
        owner.verify()
        return result

    def _refuse(self, why: str) -> None:
        self.why_eager = why
        self.forget()


def _leaves(tree: Any) -> list[Any]:
    """Torch's own function takes longer than a small network."""
    leaves = []
    for one in tree.values() if type(tree) is dict else tree if isinstance(tree, tuple) else [tree]:
        if type(one) is dict or isinstance(one, tuple):
            leaves += _leaves(one)
        else:
            leaves.append(one)
    return leaves


def _as_tensors(tree: Any) -> Any:
    if type(tree) is dict:
        return {key: _as_tensors(one) for key, one in tree.items()}
    if type(tree) is tuple:
        return tuple(map(_as_tensors, tree))
    return as_tensor(tree) if type(tree) is np.ndarray else tree


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
