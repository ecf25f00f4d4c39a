"""Envs of several players: their steps, teams, self-play and scores."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import distrl
from distrl.config.settings import EnvSettings
from distrl.envs.game import TURN, Game, state_size
from distrl.errors import InputError
from distrl.experiments.tournament import tournament
from distrl.replay.queued import EpisodeRows
from distrl.roles import ratings
from distrl.roles.opponents import Pool
from distrl.runtime.plan import make_plan
from distrl.storage.checkpoints.manager import CheckpointManager
from tests import games, tiny
from tests.support import QUICK, ROOT, curve, distrl_in_process, live_command, run_inline, words

NIM = {"env.id": f"{ROOT}/docs/examples/nim.py:Nim", "players.pool_every_steps": 1000}
BRIEF = {"stop.steps": 600, "eval.every_steps": 300, "eval.episodes": 6}


def perfect(observation):
    return max(0, observation["observation"] % 4 - 1)


def stored_steps(folder, settings, env):
    chunks = []

    def listening(system):
        for actor in system.actors:
            insert = actor._insert
            actor._insert = lambda chunk, errors, go=insert: (
                chunks.append(chunk) or go(chunk, errors)
            )

    system = run_inline(
        folder, settings | {"agent.n_step": 1, "stop.steps": 300}, env, before=listening
    )
    steps = {}
    for chunk in chunks:
        tick, player = chunk.frames["observation"][:, 0], chunk.frames["player"][:, 0]
        for row in chunk.owned.nonzero()[0]:
            assert player[row] == player[row + 1]
            end = "terminated" * int(chunk.terminated[row]) + "truncated" * int(
                chunk.truncated[row]
            )
            steps.setdefault(player[row], set()).add(
                (tick[row], chunk.reward[row], tick[row + 1], end)
            )
    assert system.coordinator.status().env_steps == sum(one.transitions for one in chunks)
    return {player: sorted(own) for player, own in steps.items()}


@pytest.mark.parametrize("env", [games.ParallelRelay, games.TurnRelay])
@pytest.mark.parametrize("teams", [[["*"]], [["a", "c"], ["b"]], ["a", "b", "c"]])
def test_each_players_stored_steps_are_those_written_by_hand(tmp_path, env, teams):
    assert stored_steps(tmp_path / "run", {"players.teams": teams}, env) == games.RELAY_STEPS


def test_children_give_the_same_steps_out_of_lockstep(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "distrl.envs.stepping.children.ChildEnvs._in_lockstep",
        property(lambda _: False, lambda *_: None),
        raising=False,
    )
    given = {"players.teams": [["a", "c"], ["b"]], "actors.stepping": "processes"}
    assert stored_steps(tmp_path / "run", given, games.TurnRelay) == games.RELAY_STEPS


@pytest.mark.parametrize("env", [games.ParallelRelay, games.TurnRelay])
def test_a_teams_score_is_its_mean_return_from_each_seat(env):
    result = distrl.evaluate(
        lambda _: 0, 4, env=env, overrides={"players.teams": [["a", "c"], ["b"]]}
    )
    assert (result.returns, result.lengths) == ([(69 + 288) / 2, 154] * 2, [5, 2] * 2)
    assert [result.info[key] for key in ("won", "as/a/won", "as/b/won", "as/b/lost")] == [
        0.5,
        1,
        0,
        1,
    ]


def test_a_limit_cuts_every_players_open_step(tmp_path):
    given = {"players.teams": [["*"]], "env.max_episode_steps": 1}
    steps = stored_steps(tmp_path / "run", given, games.TurnRelay)
    assert steps == {0: [(0, 1, 1, "truncated")], 1: [(0, 2, 1, "truncated")]}


class Clock(ParallelEnv):
    """`late` joins after a step. The state is the time, and who is there."""

    possible_agents = ("late", "early")

    def observation_space(self, name):
        return Box(0, 9, (1,))

    def action_space(self, name):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.played = 0, ["early"], 0
        return {"early": np.zeros(1)}, {}

    def step(self, actions):
        self.time, self.played = self.time + 1, self.played + len(actions)
        self.agents = [*self.possible_agents] * (self.time < 3)
        values = np.float32([self.time]), 1, False, self.time == 3, {}
        return tuple(dict.fromkeys(self.possible_agents, one) for one in values)

    def state(self):
        return {"time": self.time, "there": [1] * len(self.agents)}


@pytest.mark.parametrize(("limit", "decisions", "state"), [(9, 5, [3, 0]), (2, 3, [2, 1])])
def test_a_cut_game_ends_with_its_last_state_and_no_step_that_was_not_played(
    limit, decisions, state
):
    game, turns = Game(env := Clock(), EnvSettings(), state_size(env), limit), []
    game.reset()
    while not turns or turns[-1].due:
        turns.append(game.step(0)[4][TURN])
    assert len(turns) == env.played == decisions
    assert [one.observation["state"].tolist() for one in turns[-1].leaving] == [state] * 2


def test_an_env_may_keep_an_attribute_named_state(train):
    assert (
        train(BRIEF | {"env.id": "pettingzoo.classic.rps_v2:env"}).summary["status"] == "finished"
    )


def test_a_script_must_keep_to_its_space_and_seats_are_taken_equally():
    assert len(distrl.evaluate(perfect, 3, env=NIM["env.id"]).returns) == 4
    with pytest.raises(InputError, match="gave 7"):
        distrl.evaluate(perfect, 2, env=NIM["env.id"], opponent=lambda _: 7)


def test_a_game_that_is_only_repeated_gives_no_narrow_interval(train):
    table = tournament([str(train(BRIEF | NIM).path), f"{__file__}:perfect"], 100, 0, True)
    assert min(one["high"] - one["low"] for one in table["ratings"]) > 250


def test_rounds_hold_each_players_stacked_steps_in_order(tmp_path):
    seen = []

    def listening(system):
        fetch = system.learner.loader.fetch
        system.learner.loader.fetch = lambda job: seen.extend(job.chunks) or fetch(job)

    given = {"players.teams": [["*"]], "env.frame_stack": 2, "agent.rollout_steps": 5}
    system = run_inline(
        tmp_path / "run", given | {"stop.steps": 200}, games.TurnRelay, "ppo", listening
    )
    rows = EpisodeRows(seen, make_plan("ppo", QUICK | given, games.TurnRelay).agent.rule, 2)
    stacks = rows.observation(rows.owned.nonzero()[0])
    found = {
        (player[1, 0], *ticks[:, 0])
        for player, ticks in zip(stacks["player"], stacks["observation"], strict=True)
    }
    assert found == {(0, 0, 0), (0, 0, 1), (0, 3, 3), (1, 0, 0), (1, 0, 2), (2, 2, 2), (2, 2, 3)}
    assert rows.owned.sum() == system.coordinator.status().env_steps


@pytest.mark.parametrize(
    ("preset", "arguments"),
    [
        ("ppo", {}),
        ("dqn", {}),
        ("ppo", {"large": 2}),
        ("ppo", {"small": "box", "large": 2}),
        ("sac", {"small": "box", "large": 1}),
    ],
)
def test_a_team_with_unequal_spaces_learns_and_each_player_gets_its_own_actions(
    train, preset, arguments
):
    given = {"env.kwargs": arguments, "stop.steps": 20_000, "eval.every_steps": 1000}
    run = train(given | {"stop.score": 2}, games.Echo, preset)
    policy, env = distrl.load_policy(run), games.Echo(**arguments)
    assert (run.summary["best_score"], curve(run, "eval/hits")[-1]) == (2, 2)
    for seed in range(4):
        observations, _ = env.reset(seed)
        actions = {name: policy.act(one, player=name) for name, one in observations.items()}
        for name, one in observations.items():
            assert policy.act_batch(np.array([one] * 2), player=name)[1] == pytest.approx(
                actions[name]
            )
            assert policy.new_episode(player=name).act(one) == pytest.approx(actions[name])
        assert env.step(actions)[1]["small"] == 2
    assert [part.key for part in policy._codec.privileged.parts] == ["state"] * (preset != "dqn")
    assert np.isfinite(policy.value(0, player="small", state=[0]))
    with pytest.raises(InputError, match=r"with player=\. It has small, large"):
        policy.act(0)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("iqn", NIM),
        (
            "r2d2",
            NIM | {"agent.sequence_steps": 4, "agent.burn_in_steps": 2, "learner.batch_size": 4},
        ),
        ("reinforce", NIM),
        ("ppo", NIM | {"agent.recurrent": True, "players.opponents": {"self": 1, "random": 1}}),
        ("xqc", {"env.id": f"{games.__file__}:Echo", "env.kwargs": {"small": "box", "large": 1}}),
        (f"{ROOT}/docs/examples/log_cosh_dqn.py:LogCoshDqn", NIM),
    ],
)
def test_other_agents_train_unchanged(train, preset, settings):
    run = train(
        BRIEF | settings | {"stop.steps": 1200, "replay.samples_per_insert": 2}, preset=preset
    )
    assert run.summary["updates"]
    assert len(distrl.evaluate(run, 4).returns) == 4


@pytest.mark.parametrize(
    ("env", "preset", "settings", "message"),
    [
        (games.Selfish, "ppo", {}, "neither equal nor opposite.*players.teams"),
        (games.Selfish, "ppo", {"players.teams": ["smal", "large"]}, "Did you mean small"),
        (games.Selfish, "ppo", {"players.teams": ["*", "large"]}, "puts large in 2 teams"),
        (games.Echo, "sac", {"env.kwargs.large": 2}, "Use ppo or self-play"),
        (games.Echo, "ppo", {"eval.opponent": "self"}, "all players are in one team"),
        (games.Echo, "ppo", {"env.exclusive": True}, "several players, and env.exclusive"),
        (games.Echo, "dqn", {"replay.hindsight": 2}, "goals of one player"),
        (games.Echo, "reinforce", {}, "end at different times"),
        (games.Echo, "ppo", {"env.wrappers": ["ClipAction"]}, "which is for one player"),
        (tiny.Counter, "dqn", {"players.opponents": "random"}, "the env has one player"),
        (None, "ppo", NIM | {"players.opponents": "random"}, "does not have self"),
    ],
)
def test_what_has_no_meaning_is_refused(env, preset, settings, message):
    with pytest.raises(InputError, match=message):
        make_plan(preset, QUICK | settings, env)


def test_check_shows_the_players_and_what_becomes_of_the_state():
    said = distrl_in_process("check", "dqn", f"env.id={games.__file__}:Echo", *words(QUICK)).stdout
    for text in (
        "one team: small, large",
        "small: Discrete(2); large: Box",
        "does not use state()",
    ):
        assert text in said


@pytest.fixture(scope="module")
def champion(tmp_path_factory):
    given = {"run_dir": str(tmp_path_factory.mktemp("nim") / "run"), "runtime": "inline"}
    given |= {"stop.steps": 60_000, "eval.every_steps": 15_000, "eval.episodes": 50}
    given |= {"network.hidden": [64], "players.pool_every_steps": 5000, "players.pool_size": 4}
    given |= {"checkpoint.snapshot_every_steps": 15_000, "learner.lr": 3e-3}
    return distrl.train("self-play", NIM | given, progress=False)


@pytest.mark.slow
def test_self_play_solves_nim_and_its_rating_rises(champion):
    policy = distrl.load_policy(champion, actions="greedy")
    result = distrl.evaluate(policy, 10, opponent=perfect)
    assert (result.info["as/first/won"], result.info["as/second/lost"], result.mean) == (1, 1, 0)
    assert champion.summary["best_actions"] == "sampled"
    rated = curve(champion, "eval/rating")
    assert 0 < rated[0] < rated[-1] == champion.summary["rating"]


@pytest.mark.slow
def test_the_pool_is_bounded_is_fetched_once_and_survives_a_resume(champion, tmp_path, monkeypatch):
    def pool_of(path):
        newest = CheckpointManager(path, print).newest()
        return newest.learner["pool"], dict(newest.coordinator["scores"]["ratings"])

    (before, rated), fetched, receive = pool_of(champion.path), [], Pool._receive
    monkeypatch.setattr(
        Pool,
        "_receive",
        lambda *given: (
            fetched.extend((id(given[0]), k) for k, v in given[1].items() if v) or receive(*given)
        ),
    )
    copy = shutil.copytree(champion.path, tmp_path / "copy")
    distrl.resume(copy, {"stop.steps": 66_000}, progress=False)
    after, rated_after = pool_of(copy)
    kept = before.keys() & after.keys() & rated.keys()
    assert len(before) == len(after) == 4 > len(kept) > 0
    assert len(fetched) == len(set(fetched))
    for steps in kept:
        assert rated_after[steps] == rated[steps]
        assert all(np.array_equal(after[steps][k], one) for k, one in before[steps].items())


@pytest.mark.slow
def test_a_tournament_rates_the_snapshots_and_the_report_shows_it(champion):
    table = json.loads(
        distrl_in_process("tournament", champion.path, "random", "--games", 39, "--json").stdout
    )
    assert [one["policy"] for one in table["ratings"]][-2:] == [
        f"{champion.path} at 15,000",
        "random",
    ]
    assert [sum(one[key] for key in ("won", "drawn", "lost")) for one in table["results"]] == [
        40
    ] * 15
    distrl_in_process("report", champion.path, "--out", "page.html")
    assert all(text in Path("page.html").read_text() for text in ("<h2>Rating", "against 6"))


@pytest.mark.slow
def test_another_run_is_an_opponent_and_a_lone_file_names_none(champion, train):
    given = {"env.id": NIM["env.id"], "players.opponents": str(champion.path)}
    run = train(BRIEF | given | {"eval.opponent": f"{__file__}:perfect"})
    assert np.mean(curve(run, "train/lost")) > 0.8
    assert (run.summary["results"]["lost"], run.summary["rating"]) == (1, None)
    said = distrl_in_process("eval", run.path, "--opponent", "self", "--trace", "steps.csv").stdout
    assert "Against self, it won 50%, drawn 0%, lost 50%.\n  as first: score" in said
    assert '"second"' in Path("steps.csv").read_text()
    lone = distrl.evaluate(run.path / "best.safetensors", env=NIM["env.id"])
    assert lone.opponent == "random"


@pytest.mark.slow
def test_a_game_is_exported_and_filmed(train):
    run = train(BRIEF | {"env.id": f"{games.__file__}:Echo"}, preset="ppo")
    assert not distrl_in_process("export", run.path, "--onnx", "model.onnx").returncode
    given = {"observation": np.float32([[0, 1, 0]]), "player": np.int64([0])}
    given["action_mask"] = np.array([[True, True, False, False]])
    action = onnxruntime.InferenceSession("model.onnx").run(["action"], given)[0][0]
    assert 5 + action == distrl.load_policy(run, actions="greedy").act(1, player="small")
    assert "['small', 'large']" in Path("model.preprocessing.txt").read_text()
    distrl.evaluate(run, 2, video="game.gif")
    assert Path("game.gif").stat().st_size


@pytest.mark.slow
def test_self_play_goes_on_with_its_pool_when_the_learner_is_lost(tmp_path):
    given = NIM | {"stop.steps": 10**7, "checkpoint.every_seconds": 1, "eval.every_steps": 2000}
    given |= {"players.pool_size": 200, "players.pool_every_steps": 3000, "actors.count": 2}
    with live_command(tmp_path / "run", given) as live:
        then = live.wait_for(lambda summary: (summary["checkpoint_steps"] or 0) > 7000)
        psutil.Process(live.pid("learner")).kill()
        live.wait_for(lambda now: now["restarts"] and now["env_steps"] > then["env_steps"] + 4000)
        live.process.terminate()
        live.finish()
    pool = CheckpointManager(tmp_path / "run", print).newest().learner["pool"]
    assert sorted(int(steps) // 3000 for steps in pool) == list(range(len(pool)))


def test_ratings_give_the_odds_that_were_seen():
    assert ratings.performance([(1.0, 50.0)] * 10_000 + [(0.0, 50.0)] * 1000) == pytest.approx(
        450, abs=1
    )
    odds = 10.0 ** np.subtract.outer(true := np.array([1, 0, -1]) / 2, true)
    rated, errors = ratings.fitted(10_000 * odds / (1 + odds) * (1 - np.eye(3)))
    assert rated == pytest.approx([200, 0, -200], abs=1)
    assert ratings.fitted(np.array([[0, 50], [50, 0]]))[1] == pytest.approx(
        ratings.SCALE / 10, rel=0.01
    )
    assert errors.max() < 3
