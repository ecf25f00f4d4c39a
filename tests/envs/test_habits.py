"""Envs as people write them: with globals, side effects, odd values and others' wrappers."""

import json
import os
import random
import re
import signal
import sys
import types
from decimal import Decimal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import safetensors
import safetensors.numpy
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.wrappers import (
    ClipReward,
    NormalizeObservation,
    NormalizeReward,
    TransformObservation,
    TransformReward,
)

import distrl
from distrl.envs import catalog
from distrl.errors import InputError, RunError
from distrl.runtime.plan import make_plan
from distrl.runtime.ray.launch import worker_setup
from distrl.storage.transitions.export import export_replay
from tests import tiny
from tests.support import QUICK, TINY, curve, distrl_in_process, run_inline, words

BRIEF = {"stop.steps": 100}
EVALUATED = {"stop.steps": 400, "eval.every_steps": 100, "eval.episodes": 3}


def notes(env=None, settings=None):
    return " ".join(make_plan("dqn", QUICK | (settings or {}), env).env.notes)


def showing(space, show):
    return lambda: tiny.Match(space, show)


def gauge():
    return TransformReward(tiny.Match(Box(0, 900, (1,)), lambda k: [500 + 9 * k]), lambda r: 40 * r)


def normalized():
    env = NormalizeObservation(gauge())
    env = TransformObservation(env, lambda seen: np.clip(seen, -5, 5), env.observation_space)
    return ClipReward(NormalizeReward(env), -5, 5)


def test_normalizers_and_their_clips_are_bypassed(train):
    run = train({"agent.epsilon": 1, "stop.steps": 1000, "eval.every_steps": 500}, normalized)
    assert run.summary["best_score"] == distrl.evaluate(run, env=normalized).mean == 40
    assert distrl.load_policy(run, env=normalized).make_env().reset()[0] in (500, 509, 518)
    assert "itself, so it bypasses NormalizeObservation and NormalizeReward" in notes(normalized)
    named = {"env.id": "CartPole-v1", "env.wrappers": ["NormalizeReward"], "eval.every_steps": 100}
    run = train(BRIEF | named)
    assert curve(run, "eval/score") == curve(run, "eval/length")


def test_a_normalizer_that_the_user_froze_stays():
    def frozen():
        env = NormalizeObservation(showing(Box(0, 9, (1,)), lambda k: [7.0])())
        env.obs_rms.mean[:], env.update_running_mean = 3, False
        return env

    found = make_plan("dqn", QUICK, frozen).env
    assert (found.notes, found.frames["observation"][0]) == ([], pytest.approx([4]))


def test_a_policy_that_learned_under_a_normalizer_keeps_it(train):
    run = train(BRIEF, normalized)
    for file in run.path.glob("*.safetensors"):
        with safetensors.safe_open(file, "numpy") as opened:
            header = json.loads(opened.metadata()["distrl"])
        del header["codec"]["bypasses_normalizers"]
        arrays = safetensors.numpy.load_file(file)
        safetensors.numpy.save_file(arrays, file, {"distrl": json.dumps(header)})
    for setting in ("run_dir", "init_from"):
        found = make_plan("dqn", QUICK | {setting: str(run.path)}, normalized).env
        assert "stays on" in found.notes[0]
        assert abs(found.frames["observation"]).max() <= 5
    assert abs(distrl.load_policy(run, env=normalized).make_env().reset()[0]) <= 5


BYTES = Box(0, 255, (8, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("space", "value", "settings", "message"),
    [
        (BYTES, np.full(BYTES.shape, 0.25), {}, "holds 0.25, which uint8 cannot hold.*float32"),
        (BYTES, np.full(BYTES.shape, 0.25), {"env.resize": [4, 4]}, "holds 0.25, which uint8"),
        (Dict(board=Box(0, 255, (2,), np.uint8)), {"board": [2, 512]}, {}, "`board` holds 512"),
        (Box(0, 255, (1,), np.uint8), [-1], {}, "holds -1"),
        (Box(0, 255, (1,), np.uint8), [np.nan], {}, "holds nan.*finite numbers"),
        (Box(0, np.inf, (1,), np.float64), [1e39], {}, r"holds 1e\+39.*Scale it down"),
        (Box(0, np.inf, (1,), np.float16), [1e5], {}, "float16 cannot hold"),
        (MultiBinary(2), [0, 2], {}, "holds 2, which bool"),
        (Discrete(3), 1.5, {}, "holds 1.5, which is not a whole number"),
    ],
)
def test_a_value_that_its_dtype_cannot_hold_is_refused(space, value, settings, message):
    with pytest.raises(InputError, match=message):
        notes(showing(space, lambda k: value), settings)


def test_whole_numbers_may_come_as_floats_but_a_reward_must_fit_float32():
    env = showing(Tuple([BYTES, Discrete(9)]), lambda k: (np.full(BYTES.shape, 200.0), 7.0))
    frames = make_plan("dqn", QUICK, env).env.frames
    assert (set(frames["0"].flat), set(frames["1"].flat)) == ({200}, {7})
    with pytest.raises(InputError, match=r"reward of -1e\+39.*Scale it down"):
        notes(lambda: TransformReward(tiny.Counter(), lambda _: -1e39))


WIDE, PICTURE = Box(0, np.inf, (2,), np.float64), Box(0, 255, (40, 40))


@pytest.mark.parametrize(
    ("space", "show", "note"),
    [
        (Dict(clock=WIDE), lambda k: {"clock": [k, 2e9 + 5 * k]}, "1 of the observation's `clock`"),
        (WIDE, lambda k: [51.4779 + 1e-6 * k, 0], "Subtract a fixed offset"),
        (Box(0, 2**40, (1,), np.int64), lambda k: [2**33 + k], "lost in the network's float32"),
        (WIDE, lambda k: [2e9 + 1e6 * k, 0.1], None),
        (WIDE, lambda k: [k / 3, 2e9], None),
        (PICTURE, lambda k: np.full((40, 40), k / 2), "almost black. Give observation_space"),
        (Box(0, 1, (40, 40)), lambda k: np.full((40, 40), 99 * k), "far too bright"),
        (PICTURE, lambda k: np.full((40, 40), 99 * k), None),
    ],
)
def test_values_that_the_network_cannot_tell_apart_get_a_note(space, show, note):
    found = notes(showing(space, show))
    assert note in found if note else not found


class Shared(tiny.Match):
    """All instances keep their state in one place."""

    world = types.SimpleNamespace(case=0)
    case = property(lambda self: self.world.case, lambda self, k: setattr(self.world, "case", k))

    def __init__(self):
        super().__init__(Discrete(3), int)


class Licensed(tiny.Counter):
    seats, taken = 1, 0

    def __init__(self):
        super().__init__(((7, 4),))
        if Licensed.taken >= self.seats:
            raise RuntimeError("no seat is free")
        Licensed.taken += 1

    def close(self):
        Licensed.taken -= 1


def test_instances_that_cannot_share_a_process_get_one_each_or_are_refused():
    serial = {"actors.stepping": "serial"}
    for env, cause in ((Shared, "disturb each other"), (Licensed, "no seat is free")):
        assert make_plan("dqn", QUICK, env).actor.recipe.in_processes
        with pytest.raises(InputError, match=f"{cause}.*set actors.stepping=processes"):
            notes(env, serial)
    assert notes(Shared, serial | {"actors.envs_each": 1}) == ""
    for env in (tiny.Counter, tiny.Noise, tiny.three_doors, Dice):
        assert notes(env, serial) == ""


@pytest.mark.parametrize(("preset", "seats"), [("dqn", 1), ("dqn", 2), ("mfec", 2)])
def test_a_process_never_holds_more_envs_than_envs_each(train, monkeypatch, preset, seats):
    monkeypatch.setattr(Licensed, "seats", seats)
    run = train(EVALUATED | {"actors.envs_each": seats}, Licensed, preset)
    assert len(curve(run, "eval/score")) >= 3
    assert all(
        4 <= length <= 7 for length in curve(run, "eval/length") + curve(run, "train/length")
    )
    assert run.summary["restarts"] == 0
    assert preset == "mfec" or run.summary["replay_size"] == run.summary["env_steps"]
    assert set(distrl.evaluate(distrl.load_policy(run, env=Licensed), 9).lengths) == {4, 7}


class Dice(tiny.Counter):
    def __init__(self):
        super().__init__()
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    def observe(self):
        return np.float32([random.random(), np.random.rand(), torch.rand(())])

    def reward(self, action):
        return self.observe().sum()


def test_global_random_streams_come_from_the_seed_and_the_callers_are_left_alone(tmp_path, train):
    def seen(name, seed):
        system = run_inline(tmp_path / name, BRIEF | {"seed": seed}, Dice)
        return system.actors[0].rows.frames["observation"]

    first = seen("a", 0)
    assert np.array_equal(first, seen("b", 0))
    assert not np.isin(first, seen("c", 1)).any()
    random.seed(5), np.random.seed(5)
    run = train(EVALUATED, Dice)
    returns = [distrl.evaluate(run, 2, env=Dice, seed=seed).returns for seed in (0, 0, 1)]
    assert returns[0] == returns[1] != returns[2]
    assert random.random() == random.Random(5).random()
    assert np.random.rand() == np.random.RandomState(5).rand()


WANDERER = """
import os
from tests.tiny import Counter
os.chdir("game")

class Wanderer(Counter):
    def __init__(self):
        super().__init__()
        os.chdir("levels")

    def reward(self, action):
        return len(os.listdir())
"""


def test_an_env_that_changes_folder_has_it_to_itself(train, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("game/levels").mkdir(parents=True)
    Path("game/levels/1").touch(), Path("game/levels/2").touch()
    Path("wanderer.py").write_text(WANDERER)
    run = train(BRIEF | {"env.id": "wanderer.py:Wanderer", "run_dir": "run"})
    assert (Path.cwd(), run.path.resolve()) == (tmp_path, tmp_path / "run")
    assert distrl.evaluate("run", 1).returns == [6]
    assert Path.cwd() == tmp_path


@pytest.mark.parametrize("method", ["__init__", "reset"])
def test_ctrl_c_saves_though_the_env_sets_a_handler(train, method):
    class Greedy(tiny.Counter):
        def reward(self, action):
            if self.state.tolist() == [0, 20, 2]:
                signal.raise_signal(signal.SIGINT)
            return 0.0

    def taking(self, **options):
        signal.signal(signal.SIGINT, lambda *_: None)
        return getattr(tiny.Counter, method)(self, **options)

    setattr(Greedy, method, taking)
    before = signal.getsignal(signal.SIGINT)
    summary = train({"actors.envs_total": 1}, Greedy).summary
    assert (summary["status"], summary["checkpoint_steps"]) == ("interrupted", 62)
    assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.parametrize("method", ["__init__", "reset", "step", "close"])
def test_an_exit_is_the_envs_fault(train, method):
    quitter = type("Quitter", (tiny.Counter,), {method: lambda *_, **__: sys.exit(0)})
    with pytest.raises(RunError, match=r"(?s)tried to exit.*test_habits.py.*sys.exit\(0\)"):
        train(BRIEF, quitter)


def test_an_envs_forked_child_may_exit():
    class Forker(tiny.Counter):
        def reward(self, action):
            if not (child := os.fork()):
                sys.exit(3)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
            return 0.0

    assert notes(Forker, {"actors.envs_each": 1}) == ""


def test_numbers_in_info_are_found_in_arrays_tensors_and_dicts(train):
    info = {"a": np.array(True), "b": np.array([[2.5]]), "c": torch.ones(1, requires_grad=True)}
    info |= {"d": {"e": {"f": 4}, "score": Decimal(5)}, "huge": 10**400, "lives": 10**400}
    info |= {"row": np.ones(2), "text": np.array("6"), "none": None, "nan": np.array(np.nan)}

    class Telling(tiny.Counter):
        def step(self, action):
            return *super().step(action)[:4], info

    run = train(BRIEF, lambda: Telling([[3]]))
    rows = run.metrics().to_pylist()
    found = {row["name"][6:]: row["value"] for row in rows if row["name"].startswith("train/")}
    expected = {"a": 1, "b": 2.5, "c": 1, "d/e/f": 4, "d/score": 5, "score": 3, "length": 3}
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("say", [print, lambda text: os.write(1, text.encode())])
def test_a_loud_env_is_muted(train, capfd, say):
    def loud():
        return TransformReward(tiny.Counter(), lambda reward: (say("x" * 50_000) and 0) or reward)

    assert train(BRIEF, loud).summary["score"] == 3
    assert len(capfd.readouterr().out) < 200_000
    assert notes(loud).count("prints about 50 kB a step") == 1


def test_what_a_process_on_ray_has_printed_is_kept_short(monkeypatch):
    monkeypatch.setattr(worker_setup, "MOST_OUTPUT_BYTES", 5)
    with Path("output").open("wb", buffering=0) as file:
        for text in (b"too long", b"end"):
            file.write(text)
            worker_setup.empty_if_long(file.fileno())
    assert Path("output").read_text() == "end"


class Panel(tiny.Match):
    def step(self, action):
        assert self.action_space.contains(action), action
        right = repr(action) == repr(self.answers[self.case])
        return self.case, float(right), True, False, {}


@pytest.mark.parametrize(
    ("space", "answers", "row"),
    [
        (Tuple([Discrete(2), Discrete(2, start=-1)]), [(1, -1), (0, 0), (1, 0)], 2),
        (
            Dict(go=Discrete(2), arm=Tuple([MultiDiscrete([2, 1], np.int8)])),
            [{"arm": (np.int8([k % 2, 0]),), "go": k // 2} for k in range(3)],
            3,
        ),
        (Box(-1, 0, (2,), np.int16), [np.int16([-(k % 2), -(k // 2)]) for k in range(3)], 2),
    ],
)
def test_nested_actions_and_integer_boxes_are_enumerated(train, space, answers, row):
    def env():
        return Panel(Discrete(3), int, space, answers)

    run = train({"agent.epsilon": 1, "stop.steps": 600}, env)
    assert distrl.evaluate(run, env=env).mean == 1
    policy = distrl.load_policy(run)
    assert repr([policy.act(case) for case in range(3)]) == repr(answers)
    export_replay(run.path, Path("steps.parquet"), print)
    assert len(pq.read_table("steps.parquet")["action"][0]) == row


def test_an_integer_box_stays_continuous_for_an_agent_that_can_act_in_it():
    plan = make_plan("reinforce", {}, lambda: tiny.Match(Discrete(3), int, Box(0, 3, (1,), int)))
    assert plan.env.recipe.codec.actions.kind == "continuous"


def test_a_mask_may_be_nested_as_the_actions_are():
    space = Dict(a=Discrete(2), b=Discrete(3))
    plan = make_plan("dqn", QUICK, lambda: tiny.Match(Discrete(3), int, space))
    actions = plan.env.recipe.codec.actions
    allowed = np.flatnonzero(actions.encode_mask({"b": [1, 0, 1], "a": [0, 1]}))
    assert actions.for_envs(allowed) == [{"a": 1, "b": 0}, {"a": 1, "b": 2}]


def test_all_of_highway_envs_ids_are_found():
    pytest.importorskip("highway_env")
    ids = [one.id for one in gym.registry.values() if "highway_env" in str(one.entry_point)]
    assert "parking-v0" in ids
    assert [one for one in ids if not re.search(catalog._HIGHWAY, one)] == []


class Team:
    possible_agents = ("red", "blue")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("FlappyBird-v0", r"id\. For your own env.*package:FlappyBird-v0"),
        ("Cartpol-v1", r"Did you mean CartPole-v1\? For your own env"),
        ("Pong-v5", r"Did you mean ALE/Pong-v5\?"),
        ("shooter:Basic-v1", r"id\. Importing shooter does not.*shooter.gymnasium_ids:Basic-v1"),
        ("MiniGrid-Empty-5x5-v0", r"env.wrappers=\[minigrid.wrappers:ImgObsWrapper\]"),
        ("pettingzoo.classic.chess_v6", "such as pettingzoo.classic.chess_v6:env"),
        (f"{__file__}:Team", "Subclass PettingZoo's AECEnv"),
    ],
)
def test_an_env_that_cannot_be_used_gets_the_hint_that_helps(monkeypatch, name, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("shooter").mkdir()
    Path("shooter/__init__.py").touch(), Path("shooter/gymnasium_ids.py").touch()
    with pytest.raises(InputError, match=message):
        make_plan("dqn", {"env.id": name})


@pytest.mark.parametrize(
    ("word", "meant"), [("is_slippery=no", "false"), ("success_rate=None", "null")]
)
def test_a_word_that_would_reach_a_parameter_for_no_text_is_refused(word, meant):
    with pytest.raises(InputError, match=f"env.kwargs.{word.split('=')[0]} is the text .*{meant},"):
        make_plan("dqn", ["env.id=FrozenLake-v1", f"env.kwargs.{word}"])


def test_a_word_that_may_be_meant_as_text_gets_a_note():
    assert (
        make_plan("dqn", ["env.id=FrozenLake-v1", "env.kwargs.is_slippery=false"]).env.notes == []
    )
    arguments = [f"env.id={TINY}:Faulty", "env.kwargs.fault=off", *words(QUICK)]
    assert "write false" in distrl_in_process("check", "dqn", *arguments).stdout


@pytest.mark.parametrize("data", [np.ones(2), pd.DataFrame({"a": [1]}), [torch.ones(2)]])
def test_data_in_the_arguments_never_becomes_a_list(data):
    for settings in (
        {"env.kwargs.prices": data},
        {"env": {"kwargs": {"prices": data}}},
        {"env.wrappers": [{"RescaleObservation": {"min_obs": data}}]},
    ):
        with pytest.raises(InputError, match=r"(prices|min_obs) is of type .*env=lambda: "):
            make_plan("cartpole", settings)
    assert notes(tiny.Faulty, {"env.kwargs.at": np.int64(9), "network.hidden": np.array([4])}) == ""
