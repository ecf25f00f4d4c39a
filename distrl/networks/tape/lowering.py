"""The quickest calls that do one of torch's operations, into memory that is already there.

NumPy takes a third of torch's time to start on a small array, so it gets those. Each choice is
tried against torch's own result when it is made, and torch's operation is what is left otherwise.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrl.networks.tape import numpy_ops
from distrl.networks.tape.numpy_ops import Calls as Calls

Lowering = Callable[[Any, Any, dict[str, Any], list[Any]], Calls]
"""Takes an operation, its arguments by position and by name, and the tensors for its results."""

_DRAWS = {"rand": "uniform_", "randn": "normal_"}
_PLAIN = {"convolution", "_softmax", "index_select"}


def is_plain(function: Any) -> bool:
    """Whether its results are all that it does, and depend only on its arguments."""
    return function is not None and _name(function) in _PLAIN | numpy_ops.OPERATIONS.keys()


def run_and_choose(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Lowering]:
    """Its result, and the first way that gives the same."""
    name, in_place = _name(function), function._schema.is_mutable
    trial = (args[0].clone(), *args[1:]) if in_place and isinstance(args[0], Tensor) else args
    result = function(*args, **kwargs)
    if name.removesuffix("_like") in _DRAWS and "generator" not in kwargs:
        return result, _draw
    if name.startswith(("empty", "new_empty")):
        return result, lambda *_: []
    is_method = in_place and trial is not args and name[-1] == "_"
    last_way = _by_method if is_method and name[0] != "_" and hasattr(Tensor, name) else _by_torch
    is_random = torch.Tag.nondeterministic_seeded in function.tags
    if is_random or "batch_norm" in name or (in_place and not is_method):
        return result, last_way
    expected = list(result) if isinstance(result, tuple | list) else [result]
    for way in (_by_numpy,) if in_place else (_by_numpy, _by_binding):
        found = [trial[0]] if in_place else [_like(one) for one in expected]
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
                for call in way(function, trial, kwargs, found):
                    call()
        except Exception:  # This way does not take such arguments.
            continue
        if all(map(_agrees, found, expected)):
            return result, way
    return result, last_way


def _by_numpy(function: Any, args: Any, kwargs: dict[str, Any], results: list[Any]) -> Calls:
    lower = numpy_ops.OPERATIONS[_name(function).removesuffix("_")]
    return lower(
        *map(_array, results), *map(_array, args), **{k: _array(v) for k, v in kwargs.items()}
    )


def _by_binding(function: Any, args: Any, kwargs: dict[str, Any], results: list[Any]) -> Calls:
    """Torch's own function of that name, which is quicker to call than the operation."""
    name, out = _name(function), results[0] if len(results) == 1 else tuple(results)
    if name in ("clone", "_to_copy"):
        return [partial(results[0].copy_, args[0])]
    binding = getattr(torch, name, None) or getattr(torch._C._nn, name, None)
    if binding is None:
        return [partial(function.overloadpacket.grad_input, *args, **kwargs, grad_input=out)]
    return [partial(binding, *args, **kwargs, out=out)]


def _by_method(function: Any, args: Any, kwargs: dict[str, Any], results: list[Any]) -> Calls:
    return [partial(getattr(args[0], _name(function)), *args[1:], **kwargs)]


def _by_torch(function: Any, args: Any, kwargs: dict[str, Any], results: list[Any]) -> Calls:
    def call() -> None:
        found = function(*args, **kwargs)
        for old, new in zip(
            results, found if isinstance(found, tuple | list) else [found], strict=True
        ):
            if old is not None and old is not new:
                old.copy_(new)

    return [call]


def _draw(function: Any, args: Any, kwargs: dict[str, Any], results: list[Any]) -> Calls:
    return [getattr(results[0], _DRAWS[_name(function).removesuffix("_like")])]


def _name(function: Any) -> str:
    return str(function.overloadpacket.__name__)


def _array(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_array(one) for one in value]
    return value.detach().numpy() if isinstance(value, Tensor) else value


def _like(tensor: Tensor | None) -> Tensor | None:
    """Full of what no result is likely to hold."""
    if tensor is None:
        return None
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).fill_(113)


def _agrees(found: Tensor | None, expected: Tensor | None) -> bool:
    if found is None or expected is None:
        return found is expected
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point() or not expected.numel():
        return found.equal(expected)
    rounding = 1e-5 * float(expected.nan_to_num(0, 0, 0).abs().max())
    return found.allclose(expected, 1e-4, rounding, equal_nan=True)
