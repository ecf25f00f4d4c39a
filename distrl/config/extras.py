"""Packages that only some commands need."""

import importlib
import importlib.util
from types import ModuleType

from distrl.errors import InputError

EXTRAS = {
    "ale_py": "atari",
    "Box2D": "box2d",
    "faiss": "faiss",
    "highway_env": "dev",
    "imageio": "video",
    "imageio_ffmpeg": "video",
    "minari": "minari",
    "minatar": "minatar",
    "minigrid": "dev",
    "mlflow": "mlflow",
    "mpe2": "pettingzoo",
    "mujoco": "mujoco",
    "onnx": "onnx",
    "onnxscript": "onnx",
    "pettingzoo": "pettingzoo",
    "pygame": "video",
    "wandb": "wandb",
}
"""By a module, the extra that installs it."""


def require(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise _missing(module, purpose) from error


def require_present(module: str, purpose: str) -> None:
    """As `require`, but it does not spend the time to import it."""
    if importlib.util.find_spec(module) is None:
        raise _missing(module, purpose) from ModuleNotFoundError(name=module)


def lacked_by(error: BaseException | None) -> str | None:
    """The extra whose absence led to this error, if that is its cause."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
            return EXTRAS[error.name]
        error = error.__cause__ or error.__context__
    return None


def _missing(module: str, purpose: str) -> InputError:
    return InputError(
        f"{purpose} needs {module}, which is missing. Install distrl's `{EXTRAS[module]}` extra: "
        f"in its clone, pip install '.[{EXTRAS[module]}]'"
    )
