"""Torch's operations as calls of NumPy and of compiled loops.

Each takes the arrays for its results, and then torch's arguments with arrays for tensors. It may
raise for arguments that it does not take. Its result may be the same array as its first argument.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from distrl.arrays import Array

Calls = list[Callable[[], object]]

SMALL_PRODUCT = 2**18
"""Up to this many multiplications NumPy is quicker than torch, and never starts threads."""
SMALL_ARRAY = 2**18
"""Beyond so many elements, torch's threads and its conversions are worth its slow start."""
COMPILED_ARRAY = 2**12
"""From so many elements a compiled loop is worth importing numba, which actors then do without."""
TINY_ARRAY = 2**8
"""Up to so many elements, starting a call is all that takes time."""
SHORT_ROW = 8
MEAN = 1
"""Torch's number for that reduction of a loss."""


def _apply(ufunc: Any, out: Array, *operands: Any) -> Calls:
    if out.size > SMALL_ARRAY:
        raise NotImplementedError
    like = next((one for one in operands if isinstance(one, np.ndarray)), out)
    kind = out.dtype if out.dtype.kind == "f" else like.dtype if like.dtype.kind == "f" else None
    arrays = [one if isinstance(one, np.ndarray) else np.array(one, kind) for one in operands]
    is_even = all(one.ndim == 0 or one.strides == out.strides for one in arrays)
    if out.ndim == 2 and out.shape[1] < SHORT_ROW < len(out) // 8 and not is_even:
        # NumPy would start its inner loop anew for each row.
        turned = [np.broadcast_to(one, out.shape).T for one in arrays]
        return [partial(ufunc, *turned, out=out.T, order="C")]
    return [partial(ufunc, *arrays, out=out)]


def _copy(out: Array, source: Any, *_: Any, **__: Any) -> Calls:
    if out.size > SMALL_ARRAY:
        raise NotImplementedError
    return [partial(out.__setitem__, ..., source)]


def _add(ufunc: Any, out: Array, left: Any, right: Any, alpha: float = 1) -> Calls:
    if alpha == 1:
        return _apply(ufunc, out, left, right)
    scaled = np.empty_like(out)
    return _apply(np.multiply, scaled, right, alpha) + _apply(ufunc, out, left, scaled)


def _addcmul(out: Array, base: Array, left: Array, right: Array, value: float = 1) -> Calls:
    product = np.empty_like(out)
    return _apply(np.multiply, product, left, right) + _add(np.add, out, base, product, value)


def _divide(out: Array, left: Any, right: Any) -> Calls:
    return _apply(np.divide, out, left, right)


def _power(out: Array, base: Array, exponent: float) -> Calls:
    if isinstance(exponent, np.ndarray):
        raise NotImplementedError
    return {1: _copy(out, base), 2: _apply(np.multiply, out, base, base)}[exponent]  # type: ignore[index]


def _clamp(out: Array, values: Array, min: Any = None, max: Any = None) -> Calls:
    calls: Calls = []
    for ufunc, bound in ((np.maximum, min), (np.minimum, max)):
        if bound is not None:
            # Against a whole array it is vectorised, and against a number it is not.
            limit = bound if isinstance(bound, np.ndarray) else np.full_like(out, bound)
            calls, values = calls + _apply(ufunc, out, values, limit), out
    return calls


def _relu(out: Array, values: Array) -> Calls:
    if _is_for_loop(out, values):
        return [partial(_kernels().relu, out.reshape(-1), values.reshape(-1), np.float32(0))]
    return _clamp(out, values, 0)


def _relu_back(out: Array, gradient: Array, values: Array, threshold: float) -> Calls:
    if threshold or not _is_for_loop(out, gradient, values, least=0):
        raise NotImplementedError
    return [partial(_kernels().relu_back, *(one.reshape(-1) for one in (out, gradient, values)))]


def _where(out: Array, condition: Array, chosen: Any, other: Any) -> Calls:
    if out.size > COMPILED_ARRAY:
        raise NotImplementedError
    calls = [] if np.shares_memory(out, other) else _copy(out, other)
    return [*calls, partial(np.copyto, out, chosen, "unsafe", condition)]


def _sum(
    out: Array, values: Array, dim: Any = None, keepdim: bool = False, share: bool = False
) -> Calls:
    """As a product with ones, since NumPy's own sums are slow over all but long rows."""
    axes = sorted(one % values.ndim for one in dim) if dim else list(range(values.ndim))
    count = math.prod(values.shape[one] for one in axes)
    if count == 1:
        return _copy(out, values.reshape(out.shape, copy=False))
    is_run = axes == list(range(axes[0], axes[-1] + 1))
    if not is_run or values.dtype != np.float32 or values.size > SMALL_ARRAY:
        raise NotImplementedError
    ones = np.full(count, 1 / count if share else 1, np.float32)
    if axes[-1] == values.ndim - 1 or out.size == math.prod(values.shape[: axes[0]]):
        rows = values.reshape(-1, count, copy=False)
        return [partial(np.matmul, rows, ones, out.reshape(-1, copy=False))]
    tables = values.reshape(math.prod(values.shape[: axes[0]]), count, -1, copy=False)
    return [partial(np.matmul, ones, tables, out.reshape(len(tables), -1, copy=False))]


def _product(out: Array, left: Array, right: Array) -> Calls:
    if left.shape[-1] == 1:  # A BLAS is slow at that.
        return _apply(np.multiply, out, left, right)
    if out.ndim == 3 and len(out) == 1:
        out, left, right = out[0], left[0], right[0]
    if left.shape[-1] * math.prod(out.shape[-2:]) <= SMALL_PRODUCT:
        return [partial(np.matmul, left, right, out)]
    first, second, result = map(torch.from_numpy, (left, right, out))
    return [partial(torch.mm if out.ndim == 2 else torch.bmm, first, second, out=result)]


def _affine(out: Array, bias: Array, left: Array, right: Array) -> Calls:
    if np.shares_memory(out, bias):
        raise NotImplementedError
    is_row = bias.shape[-1] == out.shape[-1] and bias.size * out.shape[-2] == out.size
    if is_row and bias.shape[-2:-1] in ((), (1,)) and _is_for_loop(out, bias):
        tables = out.reshape(-1, *out.shape[-2:])
        add = partial(_kernels().add_bias, tables, bias.reshape(len(tables), -1))
        return [*_product(out, left, right), add]
    return _product(out, left, right) + _apply(np.add, out, out, bias)


def _squared_error(out: Array, found: Array, wanted: Array, reduction: int = MEAN) -> Calls:
    if reduction != MEAN or found.shape != wanted.shape:
        raise NotImplementedError
    error = np.empty_like(found)
    squares = _apply(np.subtract, error, found, wanted) + _power(error, error, 2)
    return squares + _sum(out, error, share=True)


def _error_back(
    out: Array, gradient: Array, found: Array, wanted: Array, reduction: int, limit: Any = None
) -> Calls:
    """Of the squared error or, with a `limit`, of Huber's."""
    factor = (1 if limit else 2) / (out.size if reduction == MEAN else 1)
    calls = _apply(np.subtract, out, found, wanted) + _clamp(out, out, limit and -limit, limit)
    calls += _apply(np.multiply, out, out, factor) if factor != 1 else []
    return calls + _apply(np.multiply, out, out, gradient)


def _tanh_back(out: Array, gradient: Array, result: Array) -> Calls:
    slope = _power(out, result, 2) + _apply(np.subtract, out, 1, out)
    return slope + _apply(np.multiply, out, out, gradient)


def _slice_back(out: Array, gradient: Array, _: Any, dim: int, *bounds: int) -> Calls:
    part = out[(slice(None),) * (dim % out.ndim) + (slice(*bounds),)]
    return [partial(out.fill, 0), *_copy(part, gradient)]


def _extreme(ufunc: Any, out: Array, values: Array, dim: Any = (), keepdim: bool = False) -> Calls:
    axes = tuple(dim) or None
    if values.size > SMALL_ARRAY or (axes and values.shape[-1] < SHORT_ROW < values.size // 64):
        raise NotImplementedError
    return [partial(ufunc.reduce, values, axes, out=out, keepdims=keepdim)]


def _argmax(out: Array, values: Array, dim: int, keepdim: bool = False) -> Calls:
    return [partial(values.argmax, dim, out, keepdims=keepdim)]


def _max(out: Array, places: Array, values: Array, dim: int, keepdim: bool = False) -> Calls:
    return _extreme(np.maximum, out, values, [dim], keepdim) + _argmax(places, values, dim, keepdim)


def _log_softmax(out: Array, values: Array, dim: int, _: bool) -> Calls:
    if values.size > TINY_ARRAY:
        raise NotImplementedError
    total = values.take([0], dim)
    calls = _extreme(np.maximum, total, values, [dim], True) + _apply(
        np.subtract, out, values, total
    )
    return [
        *calls,
        partial(np.logaddexp.reduce, out, dim, None, total, True),
        partial(np.subtract, out, total, out),
    ]


def _gather(out: Array, table: Array, dim: int, index: Array) -> Calls:
    """As in torch, an index outside the table is an error."""
    if index.size > TINY_ARRAY:
        raise NotImplementedError
    flat, axes = table.reshape(-1, copy=False), list[Any](np.indices(index.shape))
    axes[dim] = index
    return [lambda: flat.take(np.ravel_multi_index(axes, table.shape), None, out, "clip")]


def _join(out: Array, parts: list[Array], dim: int = 0) -> Calls:
    if out.size > SMALL_ARRAY:
        raise NotImplementedError
    return [partial(np.concatenate, parts, dim, out)]


def _layer_norm(
    out: Array,
    mean: Array,
    scale: Array,
    values: Array,
    shape: list[int],
    gain: Array | None,
    shift: Array | None,
    epsilon: float,
) -> Calls:
    (width,) = shape
    if not _is_for_loop(out, values):
        raise NotImplementedError
    gain, shift = _or_full(gain, width, 1), _or_full(shift, width, 0)
    rows = out.reshape(-1, width), mean.reshape(-1), scale.reshape(-1), values.reshape(-1, width)
    return [partial(_kernels().layer_norm, *rows, gain, shift, epsilon)]


def _layer_norm_back(
    out: Array,
    by_gain: Array | None,
    by_shift: Array | None,
    gradient: Array,
    values: Array,
    shape: list[int],
    mean: Array,
    scale: Array,
    gain: Array | None,
    *_: Any,
) -> Calls:
    (width,) = shape
    if not _is_for_loop(out, gradient, values, least=0):
        raise NotImplementedError
    tables = (one.reshape(-1, width) for one in (out, gradient, values))
    own = _or_full(by_gain, width, 0), _or_full(by_shift, width, 0), _or_full(gain, width, 1)
    return [partial(_kernels().layer_norm_back, *tables, mean.reshape(-1), scale.reshape(-1), *own)]


def _or_full(row: Array | None, width: int, value: float) -> Array:
    return np.full(width, value, np.float32) if row is None else row


def _is_for_loop(*arrays: Array, least: int = COMPILED_ARRAY) -> bool:
    return arrays[0].size >= least and all(
        one.dtype == np.float32 and one.flags.c_contiguous for one in arrays
    )


def _kernels() -> Any:
    from distrl.networks.tape import kernels

    return kernels


def _filling(value: float) -> Callable[..., Calls]:
    return lambda out, *_, **__: [partial(out.fill, value)]


_UFUNCS = {"mul": np.multiply, "neg": np.negative, "abs": np.abs, "exp": np.exp, "log": np.log}
_UFUNCS |= {"sqrt": np.sqrt, "tanh": np.tanh, "cos": np.cos, "sin": np.sin, "sign": np.sign}
_UFUNCS |= {"sgn": np.sign, "minimum": np.minimum, "maximum": np.maximum, "eq": np.equal}
_UFUNCS |= {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_UFUNCS |= {"ne": np.not_equal, "logical_and": np.logical_and, "bitwise_not": np.invert}

OPERATIONS: dict[str, Callable[..., Calls]] = {
    **{name: partial(_apply, ufunc) for name, ufunc in _UFUNCS.items()},
    **dict.fromkeys(("clone", "_to_copy"), _copy),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), _filling(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filling(1)),
    **dict.fromkeys(("mm", "bmm"), _product),
    **dict.fromkeys(("addmm", "baddbmm"), _affine),
    "scalar_tensor": _copy,
    "copy": lambda out, _, source, *__: _copy(out, source),
    "add": partial(_add, np.add),
    "sub": partial(_add, np.subtract),
    "rsub": lambda out, left, right: _apply(np.subtract, out, right, left),
    "addcmul": _addcmul,
    "div": _divide,
    "pow": _power,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "relu": _relu,
    "threshold_backward": _relu_back,
    "where": _where,
    "masked_fill": lambda out, values, mask, value: _where(out, mask, value, values),
    "sum": _sum,
    "mean": partial(_sum, share=True),
    "amin": partial(_extreme, np.minimum),
    "amax": partial(_extreme, np.maximum),
    "argmax": _argmax,
    "max": _max,
    "_log_softmax": _log_softmax,
    "gather": _gather,
    "mse_loss": _squared_error,
    **dict.fromkeys(("mse_loss_backward", "huber_loss_backward"), _error_back),
    "tanh_backward": _tanh_back,
    "slice_backward": _slice_back,
    "cat": _join,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_back,
}
