"""Scoring a saved policy, and watching it play."""

import contextlib
import copy
import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from distrl import seeds, simulators
from distrl.config import references
from distrl.config.entries import Overrides, joined
from distrl.config.reader import changed_env
from distrl.config.settings import EnvSettings, EvalSettings
from distrl.envs.catalog import EnvFactory
from distrl.envs.confinement import confined
from distrl.envs.eval_envs import Acting, EpisodeSet, EvalEnvs, Kept, Rules
from distrl.envs.players.games import Side
from distrl.envs.recipe import EnvRecipe
from distrl.envs.source import EnvSource
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.reading import action_codec, kinds_of, observation_parts
from distrl.envs.stepping.records import Episode
from distrl.envs.trial.probe import probe
from distrl.errors import InputError, did_you_mean, warn
from distrl.networks.devices import torch_state
from distrl.policies.baselines import Baseline, Heuristic, fits
from distrl.policies.opponents import Opponent, shares_of
from distrl.policies.policy import Policy, load_policy
from distrl.policies.policy_file import Place
from distrl.policies.stage import Stage
from distrl.policies.video import filming
from distrl.redaction import scrubbed
from distrl.roles import diagnosis
from distrl.roles.evaluator import Series, games_for
from distrl.roles.tally import Tally, standard_error
from distrl.storage import traces as trace_file

REMAKES = 3
"""How often in a row an env that raises is made anew."""


@dataclass(frozen=True)
class EvalResult:
    """What `evaluate` found."""

    mean: float
    """The mean of the episodes' scores."""
    std: float
    """The standard deviation of those scores."""
    returns: list[float]
    """Each episode's score."""
    lengths: list[int]
    """Each episode's number of steps."""
    stderr: float
    """The standard error of the mean. It is 0 if there was only one episode."""
    info: dict[str, float]
    """The mean of each number in the episodes' `info`."""
    failed_episodes: int
    """How many the env raised in, twice. Each counts with the reward that it had."""
    cutoff_steps: int | None
    """If any episode was cut, the scores are those of the first so many steps."""
    infos: list[dict[str, float]]
    """The numbers in each episode's `info`."""
    info_stderr: dict[str, float]
    """The standard error of each mean in `info`."""
    metric: str
    """What it is compared with the baseline by: `eval.metric`."""
    baseline_score: float | None
    """The baseline's mean of that."""
    baseline_failed_episodes: int
    """How many the env raised in when the baseline played. They are left out of the comparison."""
    gain: float | None
    """The mean lead over the baseline, episode for episode. It is positive if that is better."""
    gain_stderr: float | None
    """The standard error of the gain."""
    wins: float | None
    """The share of the episodes in which it did better than the baseline."""
    at_most: dict[str, float]
    """The limits of `eval.at_most`."""
    costs: dict[str, float | None]
    """The mean of each key that has a limit, or None if no episode gave it."""
    opponent: str | dict[str, float] | None
    """With several teams: whom it played. `info` then has `won`, `drawn` and `lost`."""
    remark: str
    """Says so if its actions hardly vary, or sit at a bound."""


def evaluate(
    policy: Policy | Place | Heuristic,
    episodes: int | None = None,
    *,
    seed: int = 0,
    env: EnvFactory | str | None = None,
    overrides: Overrides = (),
    trust_code: bool = False,
    last: bool = False,
    video: str | os.PathLike[str] | None = None,
    render: bool = False,
    cases: Sequence[Mapping[str, Any]] | Place | None = None,
    baseline: Policy | Place | Heuristic | None = None,
    opponent: Policy | Place | Heuristic | Mapping[str, float] | None = None,
    trace: str | os.PathLike[str] | None = None,
) -> EvalResult:
    """Plays `episodes` that no run uses. Each depends only on `seed` and its index.

    Args:
        policy: A policy, or its path or URL. Or a function from an observation to an action,
            which is also given the `action_mask` if it has a parameter of that name.
        episodes: By default one for each case, or else 10. More go round the cases.
        env: A class, a function or an id, in place of the policy's own env.
        overrides: Settings of the env, such as `{"env.kwargs.size": 9}`, and of how it is scored.
        trust_code: Allows importing the code that a policy file or a URL names.
        last: Takes a run's last policy in place of its best.
        video: An MP4 or a GIF to write the episodes to.
        render: Shows them in the env's own window.
        cases: Options for the env's `reset`, or a file of them. By default the run's `eval.cases`.
        baseline: What plays the same episodes: a function, `file.py:function`, a policy or a run.
            By default the run's `eval.baseline`.
        opponent: With several teams: `random`, `self`, or any of the kinds of `baseline`. A
            function is also given the `player` if it asks. By default the run's `eval.opponent`.
        trace: A Parquet or CSV file to write every step to.
    """
    if (episodes is not None and episodes < 1) or seed < 0:
        raise InputError("episodes must be at least 1, and seed at least 0.")
    given: dict[str, Any] = {}
    if isinstance(env, str):
        env, given["env.id"] = None, env
    if cases is not None:
        given["eval.cases"] = os.fspath(cases) if isinstance(cases, os.PathLike) else cases
    if baseline is not None:
        given["eval.baseline"] = None
    if opponent is not None:
        given["eval.opponent"] = "random"
    overrides = joined(given, overrides)
    if trace is not None:
        trace_file.require_suffix(trace := Path(trace).expanduser().absolute())
    with contextlib.ExitStack() as cleanup:
        file = None if video is None else Path(video).expanduser()
        film = None if file is None else cleanup.enter_context(filming(file.absolute()))
        if isinstance(policy, str | os.PathLike):
            policy = load_policy(policy, trust_code=trust_code, last=last)
        elif last:
            raise InputError(
                "only a run has a last policy, and this is a loaded one. Give the run directory."
            )
        recipe, settings = recipe_for(policy, env, overrides, seed, trust_code)
        baseline, codec = settings.baseline if baseline is None else baseline, recipe.codec
        teams = len(codec.players.teams) if codec.players else 1
        if teams == 1 and opponent is not None:
            raise InputError("the env has no opposing teams. Leave the opponent out.")
        opponent = None if teams == 1 else settings.opponent if opponent is None else opponent
        rival = None if baseline is None else _contender(baseline, codec, trust_code)
        shares = [] if opponent is None else shares_of(opponent, codec, "the opponent", trust_code)
        cleanup.enter_context(confined())
        cleanup.enter_context(torch_state(threads=1, seed=seed))
        count = -(-(episodes or games_for(settings, teams)) // teams) * teams
        kept = Kept(count if trace else 0, math.inf)
        wanted = EpisodeSet(seed, Series.LOADED, range(count), settings.cases or (), kept)
        acting = _acting(policy) if isinstance(policy, Policy) else _contender(policy, codec)
        stage = Stage(recipe, shares, film, render).as_in_run(policy)
        played = {"policy": stage.play(acting, wanted)}
        played |= {"baseline": Stage(recipe, shares).play(rival, wanted)} if rival else {}
        if trace is not None:
            trace_file.write_traces(trace, played)
        result = _result(played["policy"], played.get("baseline"), settings, recipe)
        return replace(result, opponent=None if opponent is None else _name(opponent))


def drive(
    place: Place, command: Sequence[str], episodes: int, seed: int, trust_code: bool, last: bool
) -> EvalResult:
    """As `evaluate`, in a program that is started once, and sees no action but the policy's."""
    policy = load_policy(place, trust_code=trust_code, last=last)
    if policy._codec.players:
        raise InputError("this policy is for several players, and a program has one. Use eval.")
    stored = policy._env.kwargs if str(policy._env.id).startswith(simulators.__name__) else {}
    arguments = {key: one for key, one in stored.items() if key == "silence_seconds"}
    own = copy.copy(policy)
    own._env = policy._env.model_copy(update={"kwargs": {}})
    factory = functools.partial(simulators.Program, list(command), **arguments)  # type: ignore[arg-type]
    source, codec = own._source(factory, trust_code), policy._codec.public
    recipe = EnvRecipe(source, replace(codec, mask_source=codec.mask_source and "info"))
    with confined(), torch_state(threads=1, seed=seed), contextlib.ExitStack() as cleanup:
        env = cleanup.enter_context(contextlib.closing(source.make(must_end=True)))
        parts = observation_parts(env.observation_space, source.settings.image_layout)
        actions = action_codec(env.action_space, (codec.actions.kind,))
        if not fits(codec, Codec(parts, actions)):
            raise InputError(
                f"the program has the spaces {env.observation_space} and {env.action_space}, and "
                "this policy was trained on others. Give a policy for this program."
            )
        envs = EvalEnvs(recipe, recipe.around(env, seeds.stream(seed, seeds.Role.PLAYER, 1)))
        wanted = EpisodeSet(seed, Series.LOADED, range(episodes), kept=Kept(0, 0))
        played = envs.play(_acting(policy), wanted, source.settings.cutoff_steps)
    return _result(played, None, EvalSettings(), recipe)


def _acting(policy: Policy) -> Acting:
    return functools.partial(policy._model.acting, policy._samples)


def _contender(given: Any, codec: Codec, trust_code: bool = False) -> Rules | Side:
    if codec.players:
        return Opponent.of(given, codec, "eval.baseline", trust_code)()
    return Baseline.of(given, codec, trust_code)()


def _name(opponent: Any) -> str | dict[str, float]:
    if isinstance(opponent, Mapping):
        return {str(_name(one)): share for one, share in opponent.items()}
    is_place = isinstance(opponent, str | os.PathLike)
    return scrubbed(os.fspath(opponent)) if is_place else getattr(opponent, "__name__", "a policy")


def recipe_for(
    policy: Policy | Heuristic,
    env: EnvFactory | None,
    overrides: Overrides,
    seed: int,
    trusts: bool,
) -> tuple[EnvRecipe, EvalSettings]:
    scoring: dict[str, Any] = {}
    if isinstance(policy, Policy):
        scoring = policy._scoring(trusts)
        source = policy._source(env, trusts, overrides, scoring)
        kinds: tuple[str, ...] = kinds_of(policy._codec)
    elif callable(policy) and (env is not None or overrides):
        source = EnvSource(changed_env(EnvSettings(), overrides, scoring)[0], env)
        kinds = "factored", "discrete", "continuous"
    else:
        raise InputError("evaluate takes a policy or its path; or a function, and its env=.")
    references.require_whole(scoring, "eval")
    teams = scoring.pop("teams", None)
    settings = EvalSettings.model_validate(scoring)
    recipe = probe(source, seed, kinds=kinds, scoring=settings, named_teams=teams).recipe
    if isinstance(policy, Policy) and recipe.codec.public != policy._codec.public:
        raise InputError(
            f"{source.name} has other spaces or masks than this policy was trained on. "
            "Use the env as it was then."
        )
    return replace(recipe, max_restarts=REMAKES), settings


def _result(
    played: list[Episode], baseline: list[Episode] | None, settings: EvalSettings, recipe: EnvRecipe
) -> EvalResult:
    tally = Tally(settings, recipe.source.settings.summed_info)
    known, score = tally.known(played), tally.score(played, baseline)
    returns, keys = [episode.score for episode in played], sorted(known.keys() & tally.is_flag)
    for key in (key for key, cost in score.costs.items() if cost is None):
        hint = (
            did_you_mean(key, keys) or " If it is given only at times, add it to env.summed_info."
        )
        warn(f"eval.at_most limits {key}, which no episode's info has held.{hint}")
    if baseline and score.gain is None and score.baseline_failed < len(baseline):
        raise InputError(
            f"no episode gave {settings.metric} for both the policy and the baseline, so they "
            "cannot be compared. Set eval.missing, or another eval.metric."
        )
    return EvalResult(
        float(np.mean(returns)),
        float(np.std(returns)),
        returns,
        [episode.length for episode in played],
        standard_error(returns),
        {key: float(np.mean(known[key])) for key in keys},
        score.failed,
        score.cutoff_steps,
        [episode.info for episode in played],
        {key: standard_error(known[key]) for key in keys},
        settings.metric,
        score.baseline,
        score.baseline_failed,
        score.gain,
        None if score.gain is None else score.gain_stderr or 0.0,
        score.wins,
        dict(settings.at_most),
        score.costs,
        None,
        diagnosis.on_actions(played, recipe.codec.actions),
    )
