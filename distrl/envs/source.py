"""Making the run's env, the same way in every process."""

import contextlib
import copy
import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, SupportsIndex, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from distrl.config import usercode
from distrl.config.settings import EnvSettings
from distrl.envs import atari, catalog, normalizers
from distrl.envs.catalog import EnvFactory
from distrl.envs.confinement import Folder, Within, confined, muted
from distrl.envs.game import Game, has_players, state_size
from distrl.envs.images import PrepareImages
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.roster import STATE
from distrl.envs.vectors import Single, Vector
from distrl.errors import InputError, did_you_mean
from distrl.watchdog import STEP_TIMEOUT

Env = gym.Env[Any, Any]
PORTING = (
    "Subclass gymnasium.Env, with reset(self, *, seed=None, options=None) returning "
    "(observation, info), and step returning (observation, reward, terminated, truncated, info)."
)
STOCK_ENVS_AT_ONCE = 32
_FOUND = ("is_muted", "is_vector", "vector_size", "_takes_count", "state_size")
_IMPORT_FOLDERS: dict[str, Path] = {}
"""The folder that importing an `env.id` changed to. A process imports it only once."""


class EnvSource:
    """The env's settings, with `auto` decided, and what makes it. It travels to every process."""

    def __init__(
        self,
        settings: EnvSettings,
        factory: EnvFactory | None = None,
        earlier: Codec | None = None,
    ) -> None:
        """`earlier` is that of weights that have learned, and says how they read the env."""
        if factory is not None and not callable(factory):
            raise InputError(
                "env= takes a class or a function that makes an env, since each actor makes its "
                "own. For arguments, use a lambda or env.kwargs."
            )
        if factory is None and settings.id is None:
            raise InputError("no env is set. Add env.id=CartPole-v1, or env.id=file.py:Class.")
        self.settings, self.earlier = settings, earlier
        self.keeps_normalizers = earlier is not None and not earlier.bypasses_normalizers
        self.factory, self.is_muted = factory, False
        self.is_vector = False
        """Whether it makes a vector env, which is known once it has made one."""
        self.vector_size: int | None = None
        """If that takes no `num_envs`: how many envs it has."""
        self._takes_count: bool | None = None
        """Whether it takes `num_envs` without naming that parameter, once that has been tried."""
        self.seconds_to_make = math.inf
        """The least that an instance has taken here. The first may also pay for imports."""
        self.state_size: int | None = None
        """For several players: the values of `state()` that are read, once that is known."""
        if earlier is not None and earlier.players:
            self.state_size = sum(part.shape[0] for part in earlier.parts if part.key == STATE)
        folder = Folder()
        with confined(), folder.entered():
            self._maker = factory or catalog.find(str(settings.id))
        if folder.path is not None:
            _IMPORT_FOLDERS[str(settings.id)] = folder.path
        self._is_importable = factory is None and ".py:" in str(settings.id)
        self.name = getattr(factory, "__name__", "the env") if factory else str(settings.id)
        self._game: atari.Game | None = None
        if isinstance(self._maker, EnvSpec) and atari.is_atari(self._maker):
            self._game = atari.Game.of(
                self._maker, settings.kwargs, settings.grayscale is not False
            )
        screen = self._game is not None and self._game.has_screen
        self.stack = settings.frame_stack if settings.frame_stack != "auto" else 1
        self._size = settings.resize if settings.resize != "auto" else None
        if screen and settings.frame_stack == "auto":
            self.stack = atari.STACK
        if screen and settings.resize == "auto":
            self._size = atari.SIZE

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Each process imports an env's file itself: its module may have another name there."""
        if self._is_importable:
            arguments = (self.settings, None, self.earlier)
            return EnvSource, arguments, {name: vars(self)[name] for name in _FOUND}
        return super().__reduce_ex__(protocol)

    @property
    def defaults(self) -> dict[str, Any]:
        return catalog.defaults(self._maker)

    @property
    def is_stock(self) -> bool:
        """Whether it is all Gymnasium's or ALE's own code, whose instances share nothing."""
        entry = str(self._maker.entry_point) if isinstance(self._maker, EnvSpec) else ""
        return entry.startswith(("gymnasium.", "ale_py.")) and not names_code(self.settings)

    def most_at_once(self, known: int) -> int:
        """The single envs that evaluation may open, if a process is `known` to hold so many."""
        if self.vector_size or self.settings.exclusive:
            return 1
        return max(known, STOCK_ENVS_AT_ONCE) if self.is_stock else known

    @property
    def is_atari(self) -> bool:
        return self._game is not None

    def make(
        self,
        actor_index: int = 0,
        env_index: int = 0,
        *,
        must_end: bool = False,
        render_mode: str | None = None,
    ) -> Env:
        """One env that gives single frames. With `must_end`, its episodes have some limit."""
        settings, folder = self.settings, Folder(_IMPORT_FOLDERS.get(str(self.settings.id)))
        named: list[dict[str, Any]]
        named = [{one: {}} if isinstance(one, str) else one for one in settings.wrappers]
        with confined(), usercode.running("loading env.wrappers"):
            wrappers = [(_wrapper(name), given) for one in named for name, given in one.items()]
        STEP_TIMEOUT.set(settings.step_timeout_seconds)
        started = time.monotonic()
        with confined(), folder.entered(), usercode.running(f"making {self.name}"):
            bare = self._bare(actor_index, env_index, 1, render_mode)
            if isinstance(bare, VectorEnv) and self._may_take_count():
                self._try_count(bare, actor_index)
                bare = self._bare(actor_index, env_index, 1, render_mode)
            if has_players(bare):
                env: Env = self._as_game(bare, wrappers, must_end)
            else:
                env = _with_bounds(self._single(bare))
                for wrapper, arguments in wrappers:
                    env = _with_bounds(wrapper(env, **copy.deepcopy(arguments)))
            if not self.keeps_normalizers:
                normalizers.bypass(env)
        self.seconds_to_make = min(self.seconds_to_make, time.monotonic() - started)
        if folder.path is not None:
            env = Within(env, folder.entered)
        if self.is_muted:
            env = Within(env, muted)
        grayscale = settings.grayscale is True and self._game is None
        if self._size or grayscale:
            env = PrepareImages(env, self._size, grayscale, settings.image_layout)
        if isinstance(game := env.unwrapped, Game):
            game.prepare = env.observation if isinstance(env, PrepareImages) else game.prepare
            return env
        if settings.max_episode_steps:
            return gym.wrappers.TimeLimit(env, settings.max_episode_steps)
        if must_end and not self.has_limit(env):
            return gym.wrappers.TimeLimit(env, settings.cutoff_steps)
        return env

    def make_stacked(self, render_mode: str | None = None) -> Env:
        """One env whose observations are those that the network sees; or a PettingZoo env."""
        env = self.make(render_mode=render_mode)
        if isinstance(env.unwrapped, Game):
            return cast(Env, env.unwrapped.players)
        if self.stack == 1:
            return env
        # The stack keeps what it is given, and an env may overwrite that.
        copied = gym.wrappers.TransformObservation(env, copy.deepcopy, env.observation_space)
        return gym.wrappers.FrameStackObservation(copied, self.stack)

    def make_vector(self, count: int, must_end: bool, actor_index: int = 0) -> Vector | None:
        """The env's own vector form, where it has one that behaves as `make` does."""
        settings, spec = self.settings, self._maker
        if not self.has_vector or self.why_no_vector(must_end):
            return None
        if self._game is not None:
            return self._game.vector(count, self._size)
        if self.is_vector:
            if self.vector_size not in (None, count):
                return None
            with usercode.running(f"making {self.name}"):
                vector: Vector = self._bare(actor_index, 0, count, None)
            if vector.num_envs != count:
                raise InputError(
                    f"{self.name} was asked for {count} envs, and made {vector.num_envs}. "
                    "Have it make num_envs of them."
                )
            return vector
        assert isinstance(spec, EnvSpec)
        try:
            limit = settings.max_episode_steps or spec.max_episode_steps
            limited = dataclasses.replace(spec, max_episode_steps=limit)
            vector = gym.make_vec(limited, count, "vector_entry_point", **settings.kwargs)  # type: ignore[arg-type]
        except TypeError:
            return None  # The vector form takes fewer arguments than the single one.
        # In the other modes a reset may overwrite a last observation. The single form is safe.
        if vector.metadata.get("autoreset_mode") == AutoresetMode.NEXT_STEP:
            return vector
        vector.close()
        return None

    @property
    def has_vector(self) -> bool:
        spec = self._maker
        if self._game is not None:
            return self._game.is_native
        is_registered = isinstance(spec, EnvSpec) and not spec.additional_wrappers
        return self.is_vector or (is_registered and getattr(spec, "vector_entry_point") is not None)  # noqa: B009

    def why_no_vector(self, must_end: bool) -> str | None:
        """What keeps it from using the vector form that it has, as a clause."""
        settings, is_own = self.settings, self.is_vector or self._game is not None
        limit = settings.max_episode_steps or getattr(self._maker, "max_episode_steps", None)
        if settings.wrappers:
            return "env.wrappers apply to single envs"
        if self._game is None and (self._size or settings.grayscale is True):
            return "env.resize and env.grayscale apply to single envs"
        if settings.max_episode_steps and is_own:
            return "env.max_episode_steps applies to single envs"
        if must_end and self._game is None and (self.is_vector or not limit):
            return "this agent needs episodes that end, and only single envs can be cut off"
        if self.is_muted or settings.id in _IMPORT_FOLDERS:
            return "it prints so much, or changes the current folder"
        return None

    def has_limit(self, env: Env) -> bool:
        if isinstance(env.unwrapped, Game):
            return self.settings.max_episode_steps is not None
        while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
            env = env.env
        return self.is_atari or isinstance(env, gym.wrappers.TimeLimit)

    def longest_episode(self, env: Env) -> int:
        """In steps, for an env that was made with `must_end`."""
        while isinstance(env, gym.Wrapper):
            if isinstance(env, gym.wrappers.TimeLimit):
                return int(env._max_episode_steps)
            env = env.env
        if self._game is None:
            return self.settings.max_episode_steps or self.settings.cutoff_steps
        frames = self._game.arguments.get("max_num_frames_per_episode") or 108_000
        return int(frames) // self._game.skip[0]

    def _bare(self, actor_index: int, env_index: int, count: int, render_mode: str | None) -> Any:
        """What the maker gives. `count` is for one that takes `num_envs`."""
        if self._game is not None:
            return self._game.single(render_mode)
        asked = catalog.parameters(self._maker) | ({"num_envs"} if self._takes_count else set())
        known = {"actor_index": actor_index, "env_index": env_index, "num_envs": count}
        arguments: dict[str, Any] = {key: value for key, value in known.items() if key in asked}
        arguments |= copy.deepcopy(self.settings.kwargs)
        if render_mode is not None:
            if not catalog.takes(self._maker, "render_mode"):
                raise InputError(
                    f"{self.name} cannot be shown. Give it a render_mode parameter, and a render() "
                    "that returns an array of [height, width, 3] when that is 'rgb_array'."
                )
            arguments["render_mode"] = render_mode
        if isinstance(self._maker, EnvSpec) and self._maker.entry_point is None:
            return gym.make_vec(self._maker, arguments.pop("num_envs", count), **arguments)
        if isinstance(self._maker, EnvSpec):
            own_limit = -1 if self.settings.max_episode_steps else None
            arguments = {"max_episode_steps": own_limit, **arguments}
            return gym.make(self._maker, disable_env_checker=True, **arguments)
        return self._maker(**arguments)

    def _as_game(self, env: Any, wrappers: list[tuple[Any, Any]], must_end: bool) -> Game:
        for wrapper, arguments in wrappers:
            if isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper):
                raise InputError(
                    f"env.wrappers has {wrapper.__name__}, which is for one player. Name a wrapper "
                    "for PettingZoo envs, such as one of SuperSuit's."
                )
            env = wrapper(env, **copy.deepcopy(arguments))
        self.state_size = state_size(env) if self.state_size is None else self.state_size
        cutoff = self.settings.cutoff_steps if must_end else math.inf
        return Game(env, self.settings, self.state_size, self.settings.max_episode_steps or cutoff)

    def _may_take_count(self) -> bool:
        maker, given = self._maker, self.settings.kwargs
        is_open = not isinstance(maker, EnvSpec) and catalog.takes(maker, "num_envs")
        return (
            self._takes_count is None
            and is_open
            and "num_envs" not in {*given, *catalog.parameters(maker)}
        )

    def _try_count(self, vector: Vector, actor_index: int) -> None:
        """`**kwargs` may pass it on, ignore it or refuse it. This closes `vector`."""
        count, self._takes_count = 2 + (getattr(vector, "num_envs", 0) == 2), True
        vector.close()
        try:
            with contextlib.closing(self._bare(actor_index, 0, count, None)) as other:
                self._takes_count = other.num_envs == count
        except Exception:
            self._takes_count = False

    def _single(self, env: Any) -> Env:
        if isinstance(env, VectorEnv):
            layout = self.settings.action_mask_layout
            env = Single(env, None if layout == "auto" else layout)
            is_named = "num_envs" in catalog.parameters(self._maker)
            is_told = isinstance(self._maker, EnvSpec) or is_named or self._takes_count
            is_free = is_told and "num_envs" not in self.settings.kwargs
            self.is_vector, self.vector_size = True, None if is_free else env.vector.num_envs
        if not isinstance(env, gym.Env) and any(
            hasattr(env, x) for x in ("agent_iter", "agents", "possible_agents")
        ):
            raise InputError(
                f"{self.name} seems to have several players. Subclass PettingZoo's AECEnv or "
                "ParallelEnv, and set possible_agents in __init__."
            )
        if not isinstance(env, gym.Env):
            raise InputError(f"{self.name} made a {type(env).__name__}, not an env. {PORTING}")
        for space in ("observation_space", "action_space"):
            if not isinstance(getattr(env, space, None), gym.Space):
                raise InputError(
                    f"{self.name} has no {space} from gymnasium.spaces. Set it in __init__."
                )
        return env


def names_code(settings: EnvSettings) -> list[str]:
    """What these settings would import, beyond Gymnasium and the families that distrl knows."""
    wrappers = [
        name for one in settings.wrappers for name in ([one] if isinstance(one, str) else one)
    ]
    named = [name for name in wrappers if not name.isidentifier()]
    if settings.id and (":" in settings.id or settings.id.endswith(".py")):
        named.insert(0, settings.id)
    return named


def names_program(settings: EnvSettings) -> list[str]:
    """What these settings would start, if the env is a `Program` or passes its arguments to one."""
    command = settings.kwargs.get("command")
    return [] if command is None else [f"the command {command!s:.200}"]


def _with_bounds(env: Env) -> Env:
    """`ClipAction` declares no bounds, and clips to those of the env inside it."""
    if isinstance(env, gym.Wrapper):
        _with_bounds(env.env)
    if isinstance(env, gym.wrappers.ClipAction):
        env.action_space = env.env.action_space
    return env


def _wrapper(name: str) -> Callable[..., Env]:
    if not name.isidentifier():
        return usercode.load_callable(name, "env.wrappers")
    known = [known for known in gym.wrappers.__all__ if known[0].isupper()]
    if name not in known:
        hint = did_you_mean(name, known) + " For your own, give file.py:Class."
        raise InputError(f"env.wrappers: {name} is not in gymnasium.wrappers.{hint}")
    found: Callable[..., Env] = getattr(gym.wrappers, name)
    return found
