"""All against all, with ratings."""

import functools
import itertools
import json
from pathlib import Path
from typing import Any, cast

import numpy as np

from distrl.config.entries import names_agent
from distrl.envs.confinement import confined
from distrl.envs.eval_envs import EpisodeSet
from distrl.envs.players.games import RESULTS
from distrl.envs.players.matches import Matches
from distrl.envs.stepping.records import Episode
from distrl.errors import InputError, RunError, warn
from distrl.networks.devices import torch_state
from distrl.policies.evaluation import recipe_for
from distrl.policies.opponents import Opponent
from distrl.policies.policy import Policy, load_policy
from distrl.policies.stage import Stage
from distrl.redaction import scrubbed
from distrl.roles import ratings
from distrl.roles.evaluator import Series
from distrl.storage import files
from distrl.storage.filenames import SNAPSHOTS, SUMMARY, TOURNAMENT

MOST_SNAPSHOTS, MOST_ENTRANTS = 10, 64
"""Of a run, evenly spaced; and in all."""
Table = dict[str, Any]


def tournament(places: list[str], games: int, seed: int, trust_code: bool) -> Table:
    """What `--json` prints. It is also kept in each run that took part, for the report."""
    entrants = dict(one for place in places for one in _entrants(place, trust_code))
    if not 2 <= len(entrants) <= MOST_ENTRANTS:
        raise InputError(
            f"a tournament takes 2 to {MOST_ENTRANTS} entrants, and these are {len(entrants)}. "
            "Name policies, random, file.py:function, or a run that has kept snapshots."
        )
    if (first := next((one for one in entrants.values() if isinstance(one, Policy)), None)) is None:
        raise InputError("a tournament needs a policy or a run, which says what the env is.")
    recipe, _ = recipe_for(first, None, (), seed, trust_code)
    if not (players := recipe.codec.players) or not players.has_opponents:
        raise InputError("these policies' env has no opposing teams. Compare them with report.")
    sides = [Opponent.of(one, recipe.codec, name, trust_code)() for name, one in entrants.items()]
    names, games = list(entrants), -(-games // len(players.teams)) * len(players.teams)
    scored, results = np.zeros((len(names), len(names))), []
    stage = Stage(recipe).as_in_run(first)
    with confined(), torch_state(threads=1, seed=seed), stage.opened(games, seed) as envs:
        for a, b in itertools.combinations(range(len(names)), 2):
            cast(Matches, envs).against = functools.partial(lambda side, *_: side, sides[b])
            played = cast(Matches, envs).play(
                sides[a], EpisodeSet(seed, Series.LOADED, range(games))
            )
            played = [one for one in played if not one.has_failed]
            counted = _independent(
                played, len(players.teams), entrants[names[a]], entrants[names[b]]
            )
            scored[a, b] = sum(map(ratings.points, counted))
            scored[b, a] = len(counted) - scored[a, b]
            counts = {key: round(sum(one.info[key] for one in played)) for key in RESULTS}
            score = float(np.mean([one.score for one in played]))
            results.append({"policy": names[a], "opponent": names[b], "score": score} | counts)
    rated = [
        {
            "policy": name,
            "rating": rating,
            "low": rating - 1.96 * error,
            "high": rating + 1.96 * error,
        }
        for name, rating, error in zip(
            names, *(x.tolist() for x in ratings.fitted(scored)), strict=True
        )
    ]
    table = {
        "games": games,
        "ratings": sorted(rated, key=lambda one: -one["rating"]),
        "results": results,
    }
    for run in (path for path in map(Path, places) if (path / SUMMARY).exists()):
        try:
            files.write_text(run / TOURNAMENT, json.dumps(table, indent=2) + "\n")
        except (RunError, OSError) as error:
            warn(f"the table was not kept for the report: {error}")
    return table


def _independent(played: list[Episode], seats: int, *pair: Any) -> list[Episode]:
    """Two who never draw their actions may play the same game again and again."""
    samples = any(x._samples if isinstance(x, Policy) else x == "random" for x in pair)
    outcomes = {(index % seats, one.score, one.length) for index, one in enumerate(played)}
    return played if samples or len(outcomes) > seats else played[:seats]


def _entrants(place: str, trust_code: bool) -> list[tuple[str, Any]]:
    """A run enters its snapshots, and its best policy."""
    if place == "random" or names_agent(place):
        return [(place, place)]
    path, name = Path(place).expanduser(), scrubbed(place).rstrip("/")
    snapshots = sorted(path.glob(f"{SNAPSHOTS}/*.safetensors")) if path.is_dir() else []
    chosen = np.linspace(0, len(snapshots) - 1, min(len(snapshots), MOST_SNAPSHOTS)).round()
    earlier = [
        (f"{name} at {int(file.stem):,}", load_policy(file, trust_code=True))
        for file in (snapshots[int(index)] for index in chosen)
    ]
    return [*earlier, (name, load_policy(place, trust_code=trust_code))]
