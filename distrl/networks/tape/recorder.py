"""Recording the operations that torch runs, each with the memory that it reads and writes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from distrl.networks.tape import lowering, purity

MOST_BYTES = 2**28
"""Of all the results of one call. Beyond that, Python's share of the time is nothing."""
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_current = threading.local()


@dataclass(frozen=True)
class View:
    """A tensor, as a layout within some memory."""

    memory: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "View":
        memory, offset = tensor.untyped_storage()._cdata, int(tensor.storage_offset())
        return View(memory, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())


class Operation(NamedTuple):
    function: Any
    lower: lowering.Lowering
    arguments: Any
    """By position and by name, with a `View` for each tensor."""
    results: list[View | None]
    changes: set[int]
    """The memory that it writes in place."""

    @property
    def reads(self) -> set[int]:
        return {one.memory for one in tree_leaves(self.arguments) if isinstance(one, View)}

    @property
    def makes(self) -> set[int]:
        return {one.memory for one in self.results if one} - self.changes


def beyond_torch(call: Callable[[], object]) -> None:
    """Makes a call that works on lasting tensors without torch, and has a recording repeat it."""
    if (recorder := getattr(_current, "recorder", None)) is None:
        call()
        return
    recorder.watch.pause()
    with _disable_current_modes():
        call()
    recorder.watch.resume()
    recorder.operations.append(Operation(None, lambda *_: [call], ((), {}), [], set()))


@dataclass(eq=False)
class Recorder(TorchDispatchMode):
    """The recorded code runs as it would without it, whether or not the tape can be kept."""

    watch: purity.Watch
    inputs: list[Tensor]
    is_kept: bool
    operations: list[Operation] = field(default_factory=list)
    memories: dict[int, UntypedStorage] = field(default_factory=dict)
    nbytes: int = 0

    def __post_init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch would import its compiler, which takes seconds.

    def __enter__(self) -> Any:
        _current.recorder = self
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        _current.recorder = None
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.watch.pause()
        try:
            if why := self._why_not(func, args, kwargs or {}):
                purity.refuse(why)
            if self.watch.why_impure or not self.is_kept:
                return func(*args, **kwargs or {})
            return self._record(func, args, kwargs or {})
        finally:
            self.watch.resume()

    def _why_not(self, function: Any, args: Any, kwargs: Any) -> str | None:
        name, tensors = function.overloadpacket.__name__, _tensors((args, kwargs))
        is_gather = name == "index" and all(one.dtype == torch.int64 for one in tensors[1:])
        if _READS_VALUES.intersection(function.tags) and not is_gather:
            return f"it reads a tensor's value, in {name}"
        is_plain = all(one.is_cpu and one.layout == torch.strided for one in tensors)
        if name in ("set_", "resize_") or not is_plain or any(map(Tensor.is_complex, tensors)):
            return f"a tape cannot hold its {name}"
        if _memories(_changed(function, args, kwargs)) & _memories(self.inputs):
            return "it changes what it is given"
        return "it is too large to gain" if self.nbytes > MOST_BYTES else None

    def _record(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is torch.ops.aten.lift_fresh.default:  # A constant, which may then be changed.
            function = torch.ops.aten.clone.default
        given, changed = _tensors((args, kwargs)), _changed(function, args, kwargs)
        arguments = tree_map_only(Tensor, View.of, (args, kwargs))
        result, lower = lowering.run_and_choose(function, args, kwargs)
        results = list(result) if isinstance(result, tuple | list) else [result]
        made = [one for one in _tensors(results) if View.of(one).memory not in _memories(given)]
        self.memories |= {View.of(one).memory: one.untyped_storage() for one in given + made}
        self.nbytes += sum(one.nbytes for one in made)
        if (made or changed) and torch.Tag.inplace_view not in function.tags:
            views = [View.of(one) if isinstance(one, Tensor) else None for one in results]
            self.operations.append(Operation(function, lower, arguments, views, _memories(changed)))
        return result


def _tensors(tree: Any) -> list[Tensor]:
    return [one for one in tree_leaves(tree) if isinstance(one, Tensor)]


def _memories(tensors: list[Tensor]) -> set[int]:
    return {one.untyped_storage()._cdata for one in tensors}


def _changed(function: Any, args: Any, kwargs: Any) -> list[Tensor]:
    declared = function._schema.arguments
    given = dict(zip((one.name for one in declared), args, strict=False)) | kwargs
    written = (one for one in declared if one.alias_info and one.alias_info.is_write)
    return _tensors([given.get(one.name) for one in written])
