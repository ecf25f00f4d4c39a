"""How numba compiles distrl's loops. Importing it takes a second, so most roles never do."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function, reorder: bool = False) -> Function:
    """It runs without the GIL, and is cached on disk if there is a folder to write to."""
    options: dict[str, Any] = {"nogil": True}
    if reorder:
        options |= {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:
        return cast(Function, numba.njit(**options)(function))


def vectorized(function: Function) -> Function:
    """As `compiled`, but its sums may be reordered. NaN still spreads, so that it is noticed."""
    return compiled(function, reorder=True)
