"""A first look at an env: its spaces, its mask, and whether it keeps the API."""

import contextlib
import copy
import os
import statistics
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from distrl import seeds
from distrl.arrays import MASK, Observation
from distrl.config import usercode
from distrl.config.settings import EvalSettings
from distrl.envs import goals, normalizers
from distrl.envs.confinement import Within, confined, counting_output, muted
from distrl.envs.game import Game
from distrl.envs.infos import numbers
from distrl.envs.recipe import EnvRecipe
from distrl.envs.source import Env, EnvSource
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import converted
from distrl.envs.spaces.reading import (
    PLAIN_KINDS,
    Kinds,
    action_codec,
    masked_actions,
    observation_parts,
    with_privileged,
)
from distrl.envs.spaces.roster import STATE
from distrl.envs.stepping import calls
from distrl.envs.stepping.batch import EnvBatch
from distrl.envs.stepping.records import Episode
from distrl.envs.trial import neighbours, notes, teams, waiting
from distrl.envs.vectors import attribute_names
from distrl.errors import DistrlError, InputError, UserCodeError, warn
from distrl.watchdog import SECONDS_TO_MAKE, Watchdog

SLOW_STEP = 0.002
MOST_RESETS = 1000
"""To find an episode that needs a decision."""
GOAL_TRIAL = 20, 0.5
"""The episodes and the seconds in which `compute_reward` is compared with the env's rewards."""
LOUD_BYTES, LOUD_STEPS = 10_000, 3
"""An env that prints so much in each of so many steps is muted."""


@dataclass(frozen=True)
class Probe:
    recipe: EnvRecipe
    observation_space: str
    action_space: str
    frames: Observation
    """Some consecutive frames."""
    longest_episode: int
    """In steps, where episodes have to end."""
    notes: list[str] = field(default_factory=list)
    """Likely mistakes that do not stop a run, each in whole sentences with its remedy."""
    has_normalizers: bool = False
    has_goals: bool = False
    attributes: frozenset[str] | None = None
    """The names of the env's, if they can be listed."""
    eval_recipe: EnvRecipe | None = None
    """If evaluation has an env of its own."""


@dataclass(frozen=True)
class Trial:
    """What random actions gave."""

    steps: int
    seconds: float
    episodes: list[Episode]


def probe(
    source: EnvSource,
    seed: int,
    watchdog: Watchdog | None = None,
    *,
    kinds: Kinds = PLAIN_KINDS,
    in_company: bool = False,
    stepping: str | None = None,
    is_inline: bool = False,
    relabels: bool = False,
    scoring: EvalSettings | None = None,
    named_teams: teams.Named | None = None,
) -> Probe:
    """Makes one env, takes a few random steps in it, and closes it. It mutes a loud `source`.

    `kinds` is as for `action_codec`. With `in_company`, a process may hold several.
    With `stepping`, it measures how the env waits, and decides whether each gets a process.
    With `relabels`, it must be fit for hindsight. `scoring` gives its limits and its cases.
    """
    rng, watchdog = seeds.stream(seed, seeds.Role.PLAYER), watchdog or Watchdog()
    remarks = notes.on_arguments(source)
    try:
        with confined(), seeds.global_streams(rng.spawn(1)[0]), contextlib.ExitStack() as cleanup:
            with watchdog.timing(SECONDS_TO_MAKE):
                env = source.make()
            cleanup.callback(_close, env, watchdog)
            if relabels and isinstance(env.unwrapped, Game):
                raise InputError("replay.hindsight is for the goals of one player. Set it to 0.")
            tried = goals.Relabeler(env, goals.Hindsight(1, 1)) if relabels else env
            found = _examine(
                source, tried, rng, watchdog, kinds, scoring.at_most if scoring else ()
            )
            remarks += found.notes
            if isinstance(game := env.unwrapped, Game):
                earlier = source.earlier and source.earlier.players
                is_known = earlier and earlier.names == game.roster.names
                given = named_teams or (earlier.teams if earlier and is_known else None)
                batch = found.recipe.around(env, rng, watchdog)
                roster, more = teams.with_teams(game, batch, given, rng)
                codec, remarks = replace(found.recipe.codec, players=roster), remarks + more
                found = replace(found, recipe=replace(found.recipe, codec=codec))
            if scoring and scoring.cases:
                _try_case(env, scoring.cases[0], watchdog)
            if isinstance(tried, goals.Relabeler):
                goals.require_fitting_parts(found.recipe.codec, source)
                with contextlib.suppress(UserCodeError):  # It may raise only now and then.
                    play_randomly(found.recipe.around(tried, rng, watchdog), rng, *GOAL_TRIAL)
            own, recipe = Within(env, muted) if source.is_muted else env, found.recipe
            if stepping and not (source.is_stock or source.is_vector):
                seconds = waiting.waiting_seconds(recipe.around(own, rng, watchdog), rng)
                recipe = replace(recipe, waiting_seconds=seconds)
            leaves = _leaves(source, stepping, bool(recipe.waiting_seconds))
            # Inline, a script may count on sharing its process with the env.
            if leaves and is_inline and stepping == "auto" and source.factory is not None:
                leaves = neighbours.is_alike_in_a_child(recipe, own, watchdog)
                remarks += [] if leaves else [neighbours.STAYS]
            if (
                in_company
                and not leaves
                and (trouble := neighbours.on_a_second(recipe, own, watchdog))
            ):
                cleanup.pop_all()
                with contextlib.suppress(DistrlError):  # The second may have closed them both.
                    _close(env, watchdog)
                if not (leaves := _leaves(source, stepping, True)):
                    raise InputError(trouble)
            found = replace(found, recipe=replace(recipe, in_processes=leaves))
    except DistrlError as error:
        if remarks:  # One of them may be the cause.
            raise type(error)("\n".join([str(error), *remarks])) from None
        raise
    return replace(found, notes=remarks)


def _leaves(source: EnvSource, stepping: str | None, would_gain: bool) -> bool:
    """Whether each env gets a child process."""
    if stepping == "processes" and (why := waiting.why_it_stays(source)):
        raise InputError(f"actors.stepping is processes, but {why}. Set it to auto.")
    is_chosen = stepping == "auto" and would_gain and not waiting.why_it_stays(source)
    return stepping == "processes" or is_chosen


def _examine(
    source: EnvSource,
    env: Env,
    rng: np.random.Generator,
    watchdog: Watchdog,
    kinds: Kinds,
    limited: Iterable[str],
) -> Probe:
    parts = observation_parts(env.observation_space, source.settings.image_layout)
    game = env.unwrapped if isinstance(env.unwrapped, Game) else None
    roster, hidden = game.roster if game else None, [STATE] if game and source.state_size else []
    parts = with_privileged(parts, source.settings.privileged + hidden)
    if roster and roster.has_unused_elements and "factored" not in kinds:
        raise InputError(
            "the players' actions are continuous and of unequal sizes, or of several kinds. Use "
            "ppo or self-play, which have a head for each element."
        )
    actions = action_codec(env.action_space, kinds)
    pid = os.getpid()
    try:
        for _ in range(MOST_RESETS):
            with watchdog.timing():
                first, info = calls.reset(env, seeds.draw_seed(rng))
            if calls.NO_DECISION not in info:
                break
    except (Exception, SystemExit) as error:
        usercode.end_if_forked(error, pid)
        raise calls.explain(error, "reset") from None
    masked = (game or source.settings.use_action_mask) and actions.mask_size > 0
    mask_source = _mask_source(env, info) if masked else None
    if mask_source:
        with usercode.running("reading the action mask"):
            mask = calls.mask_of(env, mask_source, first, info)
        layout, earlier = source.settings.action_mask_layout, source.earlier
        known = earlier.actions if earlier and earlier.mask_source else None
        actions = masked_actions(env.action_space, kinds, mask, layout, known)
    names = normalizers.found_in(env)
    codec = Codec(
        parts, actions, source.stack, mask_source, not (names and source.keeps_normalizers), roster
    )
    # Vectors are sampled as float64, to show what float32 loses.
    wide = tuple(
        replace(part, dtype="float64") if (part.kind, part.dtype) == ("vector", "float32") else part
        for part in parts
    )
    last_only = tuple(key for key in limited if key not in source.settings.summed_info)
    recipe = EnvRecipe(source, codec, has_limit=source.has_limit(env), last_only=last_only)
    envs = replace(recipe, codec=replace(codec, parts=wide)).around(env, rng, watchdog)
    exact, printed, seconds = _sample_frames(envs, rng)
    frames = exact | {part.key: converted(exact[part.key], part.dtype, part.name) for part in parts}
    remarks = notes.on_normalizers(names, source.keeps_normalizers) + notes.on_values(codec, exact)
    remarks += notes.on_summed_info(source.settings.summed_info, list(numbers(envs.info(0))))
    if printed:
        source.is_muted = True
        remarks.append(
            f"The env prints about {printed / 1000:,.0f} kB a step, so what it prints is dropped. "
            f"To see it, print less than {LOUD_BYTES // 1000} kB a step."
        )
    shown = _brief(env.observation_space), _brief(env.action_space)
    shown = _of_players(game) if game else shown
    recipe = replace(recipe, step_seconds=seconds)
    found = Probe(recipe, *shown, frames, source.longest_episode(env), remarks, bool(names))
    return replace(found, has_goals=not goals.why_no_goals(env), attributes=attribute_names(env))


class _Options(dict[str, Any]):
    """Notes whether it has been read, however that is done."""

    is_read = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("get", "items", "keys", "values", "pop", "copy", "__reduce_ex__"):
            self.is_read = True
        return super().__getattribute__(name)

    def __getitem__(self, key: str) -> Any:
        return self.get(key) if key in self else super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())


def _try_case(env: Env, case: dict[str, Any], watchdog: Watchdog) -> None:
    with watchdog.timing(), usercode.running("the env's reset with the first of eval.cases"):
        calls.reset(env, 0, options := _Options(copy.deepcopy(case)))
    if case and not options.is_read:
        warn(
            "the env's reset does not read its options, so eval.cases may change nothing. Read "
            "them there, and have each wrapper pass them on."
        )


def _close(env: Env, watchdog: Watchdog) -> None:
    with watchdog.timing(), usercode.running("closing the env"):
        env.close()


def play_randomly(envs: EnvBatch, rng: np.random.Generator, episodes: int, seconds: float) -> Trial:
    """Plays until each env has ended its share of `episodes`, or `seconds` have passed."""
    envs.reset()
    steps, started = 0, time.perf_counter()
    ended: list[Episode] = []
    wanted = np.full(envs.count, -(-episodes // envs.count))
    while True:
        outcome = envs.step(envs.codec.actions.random(rng, envs.count, envs.observation.get(MASK)))
        steps += int(outcome.stepped.sum())
        for episode in outcome.episodes:
            if wanted[episode.env_index]:
                wanted[episode.env_index] -= 1
                ended.append(episode)
        if (elapsed := time.perf_counter() - started) >= seconds or not wanted.any():
            return Trial(steps, elapsed, ended)


def _sample_frames(envs: EnvBatch, rng: np.random.Generator) -> tuple[Observation, int, float]:
    """Consecutive frames; the bytes that a loud env prints in a step, or else 0; a step's seconds.

    One step shows whether the env keeps the API. Images take more, to show how they compress, and
    so does whatever is still in doubt.
    """
    has_image = any(part.kind == "image" for part in envs.codec.parts)
    vectors = [part.key for part in envs.codec.parts if part.kind == "vector"]
    envs.reset()
    frames, printed, deadline = envs.frames, list[int](), time.monotonic() + 0.5
    seconds: list[float] = []
    for _ in range(63 if has_image else 15):
        try:
            with counting_output(printed):
                started = time.monotonic()
                envs.step(envs.codec.actions.random(rng, 1, envs.observation.get(MASK)))
                seconds.append(time.monotonic() - started)
        except UserCodeError:
            if not printed:
                raise
            break  # An env that raises only now and then can be trained on.
        frames = {key: np.concatenate([old, envs.frames[key]]) for key, old in frames.items()}
        loud = [count for count in printed if count >= LOUD_BYTES]
        if len(loud) >= LOUD_STEPS:
            return frames, min(loud), statistics.median_low(seconds)
        # A step after an episode's end is a reset, which may well be quiet.
        if max(printed[-2:]) >= LOUD_BYTES:
            continue
        if len(seconds) == 1 and seconds[0] >= SLOW_STEP:  # A first step may compile code.
            continue
        if time.monotonic() > deadline:
            break
        if not (has_image or any(notes.doubtful_columns(frames[key]) for key in vectors)):
            break
    return frames, 0, statistics.median_low(seconds)


def _mask_source(env: Env, info: dict[str, Any]) -> Literal["observation", "info", "method"] | None:
    if isinstance(env.observation_space, spaces.Dict) and MASK in env.observation_space.spaces:
        return "observation"
    if MASK in info:
        return "info"
    return "method" if env.has_wrapper_attr("action_masks") else None


def _of_players(game: Game) -> tuple[str, str]:
    """Their own observation spaces, and their action spaces."""

    def listed(space_of: Any) -> str:
        groups: dict[str, list[str]] = {}
        for name in game.players.possible_agents:
            groups.setdefault(_brief(space_of(name)), []).append(str(name))
        if len(groups) == 1:
            return next(iter(groups))
        return "; ".join(f"{', '.join(names):.80}: {text}" for text, names in groups.items())

    return listed(game.players.observation_space), listed(game.players.action_space)


def _brief(space: spaces.Space[Any]) -> str:
    """A space on one short line: a Box without its bounds."""
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{key}: {_brief(inner)}' for key, inner in space.items())})"
    if isinstance(space, spaces.Tuple):
        return f"Tuple({', '.join(map(_brief, space.spaces))})"
    return f"Box({space.shape}, {space.dtype})" if isinstance(space, spaces.Box) else str(space)
