"""Packages that only some commands need."""

import importlib
from types import ModuleType

from distrl.errors import InputError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{purpose} needs {module}, which is missing. Install distrl's `{extra}` extra: "
            f"in its clone, pip install '.[{extra}]'"
        ) from None
