"""Finding what `env.id` names."""

import contextlib
import dataclasses
import difflib
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from distrl.config import extras, usercode
from distrl.errors import InputError, did_you_mean

EnvFactory = Callable[..., Any]
"""Makes an env or a vector env of Gymnasium's, or an env of PettingZoo's."""

_HIGHWAY = (
    "highway-|^(exit|intersection|lane-keeping|merge|parking|racetrack|random-road|roundabout"
    "|two-way|u-turn)-"
)
_FAMILIES = (
    # A pattern in an id, the module that registers such ids, and the package that has it.
    ("ale/|noframeskip", "ale_py", "ale-py"),
    ("minatar/", "minatar.gym", "minatar"),
    ("minigrid-|babyai-", "minigrid", "minigrid"),
    (_HIGHWAY, "highway_env", "highway-env"),
)
_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco"}
"""Gymnasium's own families that need more than it installs, by their folder."""


def find(name: str) -> EnvSpec | EnvFactory:
    """The registered env or the callable that `name` gives. Imports what it names."""
    if package := re.match(r"(pettingzoo|mpe2)[.:]", name):
        extras.require_present(package[1], name)
        if ":" not in name:
            raise InputError(f"env.id is {name}. Name its function too, such as {name}:env.")
    if ":" not in name and not name.endswith(".py"):
        return _registered(name)
    place, attribute = usercode.split_name(name)
    if ":" in name:
        module = usercode.import_place(place, "env.id")
        names_id = attribute in gym.registry or not attribute.replace(".", "_").isidentifier()
        if names_id and not hasattr(module, attribute):
            return _registered(attribute, module)
    return usercode.load_callable(name, "env.id")


def parameters(maker: EnvSpec | EnvFactory) -> set[str]:
    """The names of the arguments that an env's class or factory declares."""
    return set(_declared(maker) or ())


def defaults(maker: EnvSpec | EnvFactory) -> dict[str, Any]:
    """Of those of them that have one."""
    declared = (_declared(maker) or {}).items()
    return {name: one.default for name, one in declared if one.default is not one.empty}


def takes(maker: EnvSpec | EnvFactory, argument: str) -> bool:
    """False only if it surely does not."""
    if (declared := _declared(maker)) is None:
        return True
    return argument in declared or any(one.kind is one.VAR_KEYWORD for one in declared.values())


def _declared(maker: EnvSpec | EnvFactory) -> Mapping[str, inspect.Parameter] | None:
    try:
        return inspect.signature(
            _load(
                maker.entry_point or maker.vector_entry_point
                if isinstance(maker, EnvSpec)
                else maker
            )
        ).parameters
    except (TypeError, ValueError):
        return None


def _load(entry: Any) -> Any:
    return load_env_creator(entry) if isinstance(entry, str) else entry


def _registered(name: str, module: ModuleType | None = None) -> EnvSpec:
    """`module` is the one that should have registered it."""
    if name not in gym.registry:
        _register_family(name)
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == name]
    spec = gym.registry.get(name) or max(versions, key=lambda spec: spec.version or 0, default=None)
    if spec is None:
        if module is None and re.fullmatch(r"[A-Za-z]+-v[04]", name) and not _near_ids(name):
            extras.require_present("ale_py", f"env.id: {name} is not a Gymnasium id. An Atari game")
        raise InputError(
            f"env.id: {name} is not a Gymnasium id.{_near_ids(name)} {_how_to_name(name, module)}"
        )
    with usercode.running(f"importing {spec.id}"):
        try:
            entry = _load(spec.entry_point)
        except gym.error.DependencyNotInstalled as error:
            extra = next(
                (x for folder, x in _EXTRAS.items() if folder in str(spec.entry_point)), ""
            )
            remedy = f"Install it: pip install 'gymnasium[{extra}]'" if extra else str(error)
            raise InputError(f"{spec.id} needs a package that is missing. {remedy}") from None
    # `__main__` is another module in every other process, so the class itself has to travel.
    if str(spec.entry_point).startswith("__main__:"):
        return dataclasses.replace(spec, entry_point=entry)
    return spec


def _near_ids(name: str) -> str:
    """Only the names are compared, since a shared version or namespace makes no two ids alike."""

    def bare(one: str) -> str:
        return re.sub(r"^.*/|-v\d+$", "", one.lower())

    near = difflib.get_close_matches(bare(name), set(map(bare, gym.registry)), n=1, cutoff=0.8)
    ids = [one for one in gym.registry if bare(one) in near]
    return did_you_mean(name, [one for one in ids if one[-3:] == name[-3:]] or ids)


def _how_to_name(name: str, module: ModuleType | None) -> str:
    if module is None:
        return (
            f"For your own env, give file.py:Class; for one that a package registers, "
            f"package:{name}."
        )
    inner = [one.name for one in pkgutil.iter_modules(getattr(module, "__path__", []))]
    likely = next((one for word in ("gymnasium", "gym", "env") for one in inner if word in one), "")
    example = f", perhaps {module.__name__}.{likely}:{name}" if likely else ""
    return f"Importing {module.__name__} does not register it. Name the module that does{example}."


def _register_family(name: str) -> None:
    for sign, module_name, package in _FAMILIES:
        if re.search(sign, name.lower()):
            try:
                module = importlib.import_module(module_name)
            except ImportError:
                raise InputError(
                    f"{name} needs a package that is missing. Install it: pip install {package}"
                ) from None
            if package == "minatar" and "MinAtar/Breakout-v1" not in gym.registry:
                module.register_envs()
            return
    # Ids such as Pong-v4 bear no sign of their family.
    with contextlib.suppress(ImportError):
        importlib.import_module("ale_py")
