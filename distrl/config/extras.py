"""Packages that only some commands need."""

import importlib
import importlib.util
from types import ModuleType

from distrl.errors import InputError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise _missing(module, extra, purpose) from None


def require_present(module: str, extra: str, purpose: str) -> None:
    """As `require`, but it does not spend the time to import it."""
    if importlib.util.find_spec(module) is None:
        raise _missing(module, extra, purpose)


def _missing(module: str, extra: str, purpose: str) -> InputError:
    return InputError(
        f"{purpose} needs {module}, which is missing. Install distrl's `{extra}` extra: "
        f"in its clone, pip install '.[{extra}]'"
    )
