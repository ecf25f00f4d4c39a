"""From a recording to a list of calls, with needless work left out and its memory used again."""

import dataclasses
import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map_only

from distrl.networks.tape import lowering
from distrl.networks.tape.recorder import Operation, Recorder, View


class Program:
    def __init__(self, recorder: Recorder, result: Any) -> None:
        outputs = [one for one in tree_leaves(result) if isinstance(one, Tensor)]
        memories = recorder.memories | {View.of(x).memory: x.untyped_storage() for x in outputs}
        kept = {View.of(one).memory for one in outputs}
        operations = _without_repeats(recorder.operations, kept)
        operations = _without_copies(_without_unused(operations, kept), kept, memories)
        memories |= _allocated(operations, kept, memories)

        def tensor(view: View) -> Tensor:
            empty = torch.empty(0, dtype=view.dtype)
            return empty.set_(memories[view.memory], view.offset, view.shape, view.strides)

        self._calls: lowering.Calls = []
        for one in operations:
            (args, kwargs), results = tree_map_only(View, tensor, (one.arguments, one.results))
            self._calls += one.lower(one.function, args, kwargs, results)
        self._result = tree_map_only(Tensor, lambda one: tensor(View.of(one)), result)

    # What is not finite is reported by the roles, in better words than a warning's.
    @np.errstate(all="ignore")
    def run(self) -> Any:
        for call in self._calls:
            call()
        return self._result


def _without_repeats(operations: list[Operation], kept: set[int]) -> list[Operation]:
    """An operation on what has not changed since it last ran gives the same again."""
    changed = set[int]().union(*(one.changes for one in operations))
    known, moves, left = dict[str, Operation](), dict[int, tuple[int, int]](), list[Operation]()
    for one in operations:
        one = _moved(one, moves)
        if one.function is None or one.changes:
            known = {k: v for k, v in known.items() if one.function and not v.reads & one.changes}
        elif lowering.is_plain(one.function) and not one.makes & (changed | kept):
            first = known.setdefault(repr((one.function, one.arguments)), one)
            if first is not one:
                pairs = zip(one.results, first.results, strict=True)
                moves |= {new.memory: (old.memory, 0) for new, old in pairs if new and old}
                continue
        left.append(one)
    return left


def _without_unused(operations: list[Operation], kept: set[int]) -> list[Operation]:
    needed, left = set(kept), list[Operation]()
    for one in reversed(operations):
        if one.changes or one.makes & needed or not lowering.is_plain(one.function):
            needed |= one.reads
            left.append(one)
    return left[::-1]


def _without_copies(
    operations: list[Operation], kept: set[int], memories: dict[int, UntypedStorage]
) -> list[Operation]:
    """A gradient that is only copied into an optimiser's buffer is made there instead."""
    born, last = _lifetimes(operations)
    moves, left = dict[int, tuple[int, int]](), list[Operation]()

    def can_move(to: View, source: View, index: int) -> bool:
        nbytes, memory = math.prod(source.shape) * source.dtype.itemsize, source.memory
        is_whole = memories[memory].nbytes() == nbytes and _layout(to) == _layout(source)
        is_spent = memory in born and memory not in kept and last[memory] == index
        if not (is_whole and is_spent) or to.memory in born:
            return False
        between = operations[born[memory] : index]
        return all(one.function and to.memory not in one.reads for one in between)

    for index, one in enumerate(operations):
        if one.function is torch.ops.aten._foreach_copy_.default:
            pairs, copied = list(zip(*one.arguments[0][:2], strict=True)), []
            uses = Counter(source.memory for _, source in pairs)
            for to, source in pairs:
                if uses[source.memory] == 1 and can_move(to, source, index):
                    moves[source.memory] = to.memory, to.offset * to.dtype.itemsize
                else:
                    copied.append((to, source))
            if not copied:
                continue
            one = one._replace(arguments=(tuple(map(list, zip(*copied, strict=True))), {}))
        left.append(one)
    return [_moved(one, moves) for one in left]


def _allocated(
    operations: list[Operation], kept: set[int], memories: dict[int, UntypedStorage]
) -> dict[int, UntypedStorage]:
    """Each result takes the memory that was freed last, which is the likeliest to be in a cache."""
    (born, last), places = _lifetimes(operations), dict[int, UntypedStorage]()
    free: defaultdict[int, list[UntypedStorage]] = defaultdict(list)
    for index, one in enumerate(operations):
        for memory in one.makes - kept:
            if born.get(memory) == index:
                nbytes = memories[memory].nbytes()
                places[memory] = free[nbytes].pop() if free[nbytes] else UntypedStorage(nbytes)
        for memory in (one.reads | one.makes) & places.keys():
            if last[memory] == index:
                free[places[memory].nbytes()].append(places[memory])
    return places | {one: UntypedStorage(memories[one].nbytes()) for one in kept & born.keys()}


def _lifetimes(operations: list[Operation]) -> tuple[dict[int, int], dict[int, int]]:
    """The operation that makes each temporary memory, and the last that uses any."""
    born, last = dict[int, int](), dict[int, int]()
    for index, one in enumerate(operations):
        born |= dict.fromkeys(one.makes - last.keys() - one.reads, index)
        last |= dict.fromkeys(one.reads | one.makes, index)
    return born, last


def _layout(view: View) -> tuple[Any, ...]:
    strides = [step for size, step in zip(view.shape, view.strides, strict=True) if size > 1]
    return view.dtype, view.shape, strides


def _moved(one: Operation, moves: dict[int, tuple[int, int]]) -> Operation:
    """`moves` gives a memory's new one, and how many bytes into that it starts."""

    def move(view: View) -> View:
        memory, start = moves.get(view.memory, (view.memory, 0))
        offset = view.offset + start // view.dtype.itemsize
        return dataclasses.replace(view, memory=memory, offset=offset)

    if not moves.keys() & (one.reads | one.makes):
        return one
    arguments, results = tree_map_only(View, move, (one.arguments, one.results))
    written = {moves[memory][0] for memory in moves.keys() & (one.makes | one.changes)}
    changes = one.changes - moves.keys() | written
    return one._replace(arguments=arguments, results=results, changes=changes)
