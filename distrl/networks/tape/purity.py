"""Whether a function does the same to its tensors each time, so that a tape may stand for it.

That holds if it reads no tensor's value, calls only torch and code of the same kind, and finds the
same Python objects each time. Whatever cannot be shown to be so counts against it.
"""

import dataclasses
import dis
import enum
import sys
import threading
import types
from collections.abc import Iterable
from typing import Any, Self

import torch
from pydantic import BaseModel
from torch import Tensor

_TRUSTED = {"torch", "distrl", "math", "cmath", "operator", "_operator", "functools", "itertools"}
_TRUSTED |= {"typing", "collections", "contextlib", "dataclasses", "abc", "enum", "builtins"}
_FOREIGN = {*sys.stdlib_module_names, "numpy", "numba", "pydantic"} - _TRUSTED
_OUTWARD = {"print", "open", "input", "breakpoint", "exec", "eval", "globals", "id", "__import__"}
_READS = {"numpy", "tolist", "from_numpy", "frombuffer", "data_ptr", "manual_seed", "set_state"}
_VALUES = (bool, int, float, complex, str, bytes, type(None), range, slice, frozenset, enum.Enum)
_CONSTANTS = (*_VALUES, torch.dtype, torch.device, torch.memory_format, BaseModel, property)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)

_current = threading.local()


class Impure(Exception):
    """The message is a clause that says why."""


def refuse(why: str) -> None:
    """Tells a recording that is under way that it cannot be kept."""
    if watch := getattr(_current, "watch", None):
        watch.why_impure = watch.why_impure or why


def can_watch() -> bool:
    """Not under a debugger or a profiler, whose user wants to see the code run."""
    return sys.getprofile() is None and sys.gettrace() is None


class Watch:
    """Notes the code that runs in its block and is neither torch's nor distrl's."""

    def __init__(self) -> None:
        self.why_impure: str | None = None
        self.codes: set[types.CodeType] = set()
        self._roots: list[object] = []

    def __enter__(self) -> Self:
        _current.watch = self
        self.resume()
        return self

    def __exit__(self, *_: object) -> None:
        self.pause()
        _current.watch = None

    def resume(self) -> None:
        sys.setprofile(self._see)

    def pause(self) -> None:
        sys.setprofile(None)

    def roots(self, but: list[object]) -> list[object]:
        """The globals and the closures that the code can read."""
        return [one for one in self._roots if not any(one is other for other in but)]

    def _see(self, frame: types.FrameType, event: str, called: Any) -> None:
        if event == "c_call" and called.__name__ in _READS:
            refuse(f"it calls {called.__name__}")
        elif event == "call" and frame.f_code not in self.codes:
            package = _package(frame.f_globals.get("__name__"))
            # A named tuple's constructor has a module of its own.
            if package not in _TRUSTED | _FOREIGN and not package.startswith("namedtuple_"):
                self._vet(frame)

    def _vet(self, frame: types.FrameType) -> None:
        code, names = frame.f_code, list[str]()
        self.codes.add(code)
        for step in dis.get_instructions(code):
            rebinds = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            if step.opname == "LOAD_GLOBAL":
                names.append(step.argval)
            elif rebinds or step.opname in ("IMPORT_NAME", "STORE_GLOBAL"):
                refuse(f"{code.co_name} binds {step.argval}")
        for name in _OUTWARD.intersection(names):
            refuse(f"{code.co_name} calls {name}")
        self._roots += [_Globals(frame.f_globals, names, code.co_names)]
        self._roots += [frame.f_locals.get(name) for name in code.co_freevars]


@dataclasses.dataclass(eq=False)
class _Globals:
    values: dict[str, Any]
    names: Iterable[str]
    attributes: Iterable[str]
    """Those that it may read of a module."""


def state_of(roots: list[object]) -> list[object]:
    """All that can be reached from them, for `is_same`. Raises `Impure` at what is opaque."""
    state, seen = list[object](), set[int]()

    def visit(one: Any, attributes: Iterable[str] = ()) -> None:
        state.append(one)
        if isinstance(one, _CONSTANTS) or (id(one) in seen and not attributes):
            return
        seen.add(id(one))
        if isinstance(one, Tensor):
            state.extend((one.data_ptr(), one.requires_grad, one.is_leaf and one.grad))
        elif isinstance(one, dict | list | tuple | set):
            state.append(len(one))
            for item in (*one, *one.values()) if isinstance(one, dict) else one:
                visit(item)
        elif isinstance(one, _Globals):
            for name in one.names:
                visit(one.values.get(name), one.attributes)
        else:
            for item in _contents(one, attributes):
                visit(item)

    for root in roots:
        visit(root)
    return state


def is_same(before: list[object], after: list[object]) -> bool:
    return len(before) == len(after) and all(
        a is b or (type(a) is type(b) and isinstance(a, _VALUES) and a == b)
        for a, b in zip(before, after, strict=True)
    )


def _contents(one: Any, attributes: Iterable[str]) -> Iterable[Any]:
    if isinstance(one, types.ModuleType):
        package = _package(one.__name__)
    else:
        package = _package((one if isinstance(one, _CODE) else type(one)).__module__)
    is_own = package not in _TRUSTED
    if package in _FOREIGN or not package or isinstance(one, torch.optim.Optimizer):
        raise Impure(f"it can reach {getattr(one, '__name__', type(one).__name__)}, of {package}")
    if isinstance(one, types.ModuleType):
        return [vars(one).get(name) for name in attributes if is_own]
    if isinstance(one, type):
        own = (vars(kind) for kind in one.__mro__ if _package(kind.__module__) not in _TRUSTED)
        return [v for some in own for k, v in some.items() if k[:1] != "_" and not _is_method(v)]
    if isinstance(one, types.MethodType):
        return [one.__self__]
    if isinstance(one, _CODE) or (not is_own and _is_frozen(one)):
        return []
    if not hasattr(one, "__dict__") or isinstance(one, types.GeneratorType):
        raise Impure(f"it can reach a {type(one).__name__}")
    return [vars(one), type(one)] if is_own else [vars(one)]


def _is_method(value: Any) -> bool:
    """Those that run are watched. A class within a class holds settings."""
    return isinstance(value, (*_CODE, staticmethod, classmethod)) or hasattr(value, "__get__")


def _is_frozen(one: Any) -> bool:
    return bool(getattr(getattr(one, "__dataclass_params__", None), "frozen", False))


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]
