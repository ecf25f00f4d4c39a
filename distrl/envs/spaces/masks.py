"""Reading an action mask by its shape.

A `joint` mask has a flag for each combination of the action's elements. One that is `per_element`
has a flag for each value of each element: end to end, nested, or in rows that are padded.
"""

import functools
import math
import operator
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from distrl.arrays import Array, Shape, as_numbers
from distrl.errors import InputError

Layout = Literal["joint", "per_element"]


def readings(mask: Any, sizes: tuple[int, ...]) -> dict[Layout, Array]:
    """The flat flags, for each layout that fits. `sizes` are those of the discrete elements."""
    array, found = as_numbers(mask), dict[Layout, Array]()
    if array is not None:
        flags = array.ravel().astype(bool)
        found = {layout: flags[places] for layout, places in _places(array.shape, sizes).items()}
    if array is None or (not found and _holds_arrays(mask)):
        pieces = _pieces(mask)
        ends, wanted = list(accumulate(map(len, pieces))), list(accumulate(sizes))
        if ends[-1:] == wanted[-1:] and (len(sizes) == 1 or set(ends) <= {0, *wanted}):
            found["per_element"] = np.concatenate(pieces)
    return found


def names_elements(mask: Any) -> bool:
    """Whether it is a mapping, or a tuple of arrays as Gymnasium has one for each element."""
    is_tuple = isinstance(mask, tuple) and all(isinstance(one, np.ndarray) for one in mask)
    return is_tuple or isinstance(mask, Mapping)


def read(mask: Any, sizes: tuple[int, ...], layout: Layout | None) -> tuple[Layout, Array]:
    """`layout` decides where both fit. With None, as in formats 1 and 2, the flags' number does."""
    if layout is None:
        flags = np.concatenate(_pieces(mask))
        if len(flags) in (sum(sizes), math.prod(sizes)):
            return "per_element" if len(flags) == sum(sizes) else "joint", flags
    if not (found := readings(mask, sizes)):
        raise misfit(mask, sizes)
    return (layout, found[layout]) if layout in found else next(iter(found.items()))


def misfit(mask: Any, sizes: tuple[int, ...]) -> InputError:
    count, array = sum(map(len, _pieces(mask))), as_numbers(mask)
    if len(sizes) == 1:
        return InputError(
            f"the action mask has {count} entries, and there are {sizes[0]} actions. Give one flag "
            "for each."
        )
    shape = "" if array is None or array.ndim < 2 else f", in the shape {array.shape}"
    return InputError(
        f"the action mask has {count} entries{shape}, and the action's elements have {list(sizes)} "
        f"values. Give one flag for each value of each element, {sum(sizes)} in all; or one for "
        "each combination, in an array of that shape."
    )


@functools.lru_cache(64)
def _places(shape: Shape, sizes: tuple[int, ...]) -> dict[Layout, Array | slice]:
    """Where the flags lie in a flattened array of this shape."""
    count, found = math.prod(shape), dict[Layout, Array | slice]()
    if len(sizes) == 1:
        return {"per_element": slice(None)} if count == sizes[0] else {}
    if count == math.prod(sizes) and _products(shape) <= _products(sizes):
        found["joint"] = slice(None)
    if count == sum(sizes) == max(shape, default=1):
        found["per_element"] = slice(None)
    elif shape[-1:] == (max(sizes),) and count == len(sizes) * max(sizes):
        found["per_element"] = np.flatnonzero(np.arange(max(sizes)) < np.array(sizes)[:, None])
    return found


def _products(sizes: tuple[int, ...]) -> set[int]:
    """An array's axes may each hold several neighbouring elements."""
    return {1, *accumulate(sizes, operator.mul)}


def _holds_arrays(mask: Any) -> bool:
    kinds = np.ndarray, list, tuple
    return isinstance(mask, tuple | list) and any(isinstance(one, kinds) for one in mask)


def _pieces(mask: Any) -> list[Array]:
    """Flat bools, from each of the arrays in nested lists."""
    if isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim:
        mask = mask.tolist()
    if (array := as_numbers(mask)) is not None and not _holds_arrays(mask):
        return [array.ravel().astype(bool)]
    if not isinstance(mask, tuple | list):
        raise InputError("the action mask is not an array of flags. Give one for each action.")
    return [piece for one in mask for piece in _pieces(one)]
