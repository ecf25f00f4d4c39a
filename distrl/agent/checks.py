"""Calling an agent's methods, and naming the line of one that breaks the contract."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from distrl.config import usercode
from distrl.errors import DistrlError, InputError


def call(method: Callable[..., Any], *arguments: Any, returns: Any = object) -> Any:
    """`method` may be a module, for its `forward`."""
    try:
        result = method(*arguments)
    except DistrlError:
        raise
    except Exception as error:
        code = _code(method)
        if not getattr(code, "__module__", "").startswith("distrl.") or _passed_user(error):
            raise usercode.user_error(error, _named(code)) from None
        if isinstance(error, NotImplementedError):
            raise mistake(type(code.__self__), f"has no {code.__name__}", "Define it.") from None
        raise
    if not isinstance(result, returns):
        wanted = getattr(returns, "__args__", [returns])[0].__name__
        raise mistake(method, f"returned {described(result)}", f"Return a value of type {wanted}.")
    return result


def mistake(method: Any, what: str, remedy: str) -> InputError:
    return InputError(f"{_named(_code(method))} {what}. {remedy}")


def require_rows(method: Any, name: str, value: Any, rows: int, is_flat: bool = False) -> None:
    if not isinstance(value, Tensor) or value.shape[: None if is_flat else 1] != (rows,):
        shape = f"[{rows}]" if is_flat else f"[{rows}, ...]"
        raise mistake(method, f"gave {described(value)} as {name}", f"Give a tensor of {shape}.")


def named(method: Any, field: str, value: Any) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise mistake(method, f"gave {described(value)} as {field}", "Give a dict, by name.")
    return value or {}


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _code(method: Any) -> Any:
    return method if inspect.isclass(method) else getattr(method, "forward", method)


def _named(code: Any) -> str:
    name = getattr(code, "__qualname__", repr(code))
    with contextlib.suppress(OSError, TypeError):
        return f"{name} ({inspect.getsourcefile(code)}, line {inspect.getsourcelines(code)[1]})"
    return name


def _passed_user(error: Exception) -> bool:
    """A built-in method may have called a subclass's."""
    frames = inspect.getinnerframes(error.__traceback__, 0) if error.__traceback__ else []
    packages = {one.frame.f_globals.get("__name__", "").partition(".")[0] for one in frames}
    return bool(packages - {"distrl", "torch", "numpy"})
