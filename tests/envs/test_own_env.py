"""The ways in which users bring their own env and encoder."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import gymnasium as gym
import nbclient
import nbformat
import numpy as np
import pytest
import torch

import distrl
from distrl.errors import InputError, RunError
from distrl.runtime.plan import make_plan
from tests import tiny
from tests.support import COMMAND, EXCLUSIVE, QUICK, ROOT, TINY, curve, desktop, words

DOORS = """
import gymnasium as gym
from {neighbour} import PRIZE

class Doors(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, bonus=0):
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        return 0, {{}}

    def step(self, action):
        return 0, action * PRIZE + self.bonus, True, False, {{}}

class Shift(gym.RewardWrapper):
    def __init__(self, env, by):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return reward + self.by

gym.register("Doors-v0", Doors)
"""


@pytest.fixture(autouse=True)
def _forget_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    gym.registry.pop("Doors-v0", None)
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(
            vars(module).get("__file__") if hasattr(module, "__dict__") else ""
        ):
            del sys.modules[name]


@pytest.fixture
def files():
    for folder, neighbour in (("a folder", "prizes"), ("game", ".prizes")):
        Path(folder).mkdir()
        Path(folder, "prizes.py").write_text("PRIZE = 2")
        Path(folder, "doors.py").write_text(DOORS.format(neighbour=neighbour))
    Path("game/__init__.py").touch()


@pytest.mark.parametrize(
    "name",
    [
        "a folder/doors.py:Doors",
        "a folder/doors.py:Doors-v0",
        "game/doors.py:Doors",
        "game.doors:Doors",
        "game.doors:Doors-v0",
    ],
)
def test_every_form_of_id_takes_kwargs_and_wrappers(train, files, name):
    wrappers = [
        {f"{name.split(':')[0]}:Shift": {"by": 10}},
        {"ClipReward": {"max_reward": 1.5}},
        "FlattenObservation",
    ]
    run = train(
        {"env.id": name, "env.kwargs.bonus": -10, "env.wrappers": wrappers, "stop.steps": 800}
    )
    assert distrl.evaluate(run, 1).returns == [1.5]


SCRIPT = """
import json, os, pathlib, random, sys, cloudpickle, distrl, numpy, prizes, torch
from distrl.runtime.plan import make_plan

recipe = make_plan("dqn", {{"env.id": "Doors-v0"}}).env.recipe
pathlib.Path("recipe").write_bytes(cloudpickle.dumps(recipe))


class Telling(Doors):
    def reset(self, *, seed=None, options=None):
        if not (file := pathlib.Path(f"{{os.getpid()}}.told")).exists():
            draws = [random.random(), numpy.random.rand(), torch.rand(()).item()]
            file.write_text(json.dumps([sys.argv[1:], draws, prizes.PRIZE]))
        return 0, {{}}


gym.register("NamedDoors-v0", "__main__:Telling")


class Steep(distrl.agents.Dqn):
    class Settings(distrl.agents.Dqn.Settings):
        steepness: float = 2.0

    def loss(self, error):
        return self.settings.steepness * error.square()


run = distrl.train("dqn", {settings}, agent=Steep, callback=lambda summary: summary["score"] != 2)
assert distrl.load_policy(run).act(0) == 1
"""


def reward_in_a_new_process(pickled_recipe):
    """For action 1, in an env that is made as an actor makes it."""
    code = "import pickle, sys; env = pickle.load(sys.stdin.buffer).source.make(); env.reset();"
    code += "print(env.step(1)[1])"
    arguments = [sys.executable, "-c", code]
    return int(subprocess.check_output(arguments, input=pickled_recipe, timeout=100))


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    """The folder in which a script has run. It registers two ids, and trains one on Ray."""
    folder = tmp_path_factory.mktemp("script")
    settings = QUICK | {"runtime": "ray", "env.id": "NamedDoors-v0", "run_dir": "run"}
    settings |= {"eval.every_steps": 200, "stop.steps": None}
    (folder / "a folder").mkdir()
    (folder / "a folder/prizes.py").write_text(
        "import random, numpy, torch\n"
        "random.seed(1), numpy.random.seed(1), torch.manual_seed(1)\nPRIZE = 2"
    )
    (folder / "a folder/script.py").write_text(
        DOORS.format(neighbour="prizes") + SCRIPT.format(settings=settings)
    )
    command = [sys.executable, "a folder/script.py", "--level", "7"]
    subprocess.run(command, cwd=folder, check=True, timeout=200)
    return folder


@pytest.mark.slow
@pytest.mark.xdist_group("script")
def test_an_id_and_an_agent_that_a_script_defines_reach_the_other_roles(script):
    assert distrl.load_run(script / "run").summary["best_score"] == 2


@pytest.mark.slow
@pytest.mark.xdist_group("script")
def test_an_id_that_a_script_registers_by_class_reaches_other_processes(script):
    assert reward_in_a_new_process((script / "recipe").read_bytes()) == 2


@pytest.mark.slow
@pytest.mark.xdist_group("script")
def test_each_process_has_the_scripts_arguments_and_random_streams_of_its_own(script):
    told = [json.loads(file.read_text()) for file in script.glob("*.told")]
    assert len(told) >= 3, "the driver, an actor and the evaluator"
    assert all(arguments == ["--level", "7"] for arguments, _, _ in told)
    assert len({draw for _, draws, _ in told for draw in draws}) == 3 * len(told)


@pytest.mark.slow
@pytest.mark.xdist_group("script")
def test_a_callback_stops_a_run_on_ray(script):
    assert distrl.load_run(script / "run").summary["stop_reason"] == "callback"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env.id": "game/door.py:Doors"}, r"no file .*door.py. Did you mean doors.py\?"),
        ({"env.id": "game/doors.py:Door"}, r"has no Door. Did you mean Doors\?"),
        ({"env.id": "game/doors.py"}, r"Name the class or function too"),
        ({"env.id": "game/doors.py:PRIZE"}, "not a class or function"),
        ({"env.id": "gam.doors:Doors"}, "no module gam.doors"),
        (
            {"env.id": "game.doors:Doors", "env.kwargs.bonos": 1},
            "unexpected keyword argument 'bonos'",
        ),
        ({"env.id": "CartPole-v1", "env.wrappers": ["ClipRewards"]}, "Did you mean ClipReward"),
    ],
)
def test_a_wrong_name_says_what_to_change(files, settings, message):
    with pytest.raises(InputError, match=message):
        make_plan("dqn", settings)


@pytest.mark.parametrize("line", ["1 / 0", "import no_such_package", "def broken(:"])
def test_a_fault_in_the_users_file_shows_only_their_frames(tmp_path, line):
    Path("maze.py").write_text(f"\n{line}\n")
    with pytest.raises(RunError) as failure:
        make_plan("dqn", {"env.id": "maze.py:Maze"})
    assert re.findall(r'File "(.*?)", line (\d+)', str(failure.value)) == [
        (str(tmp_path / "maze.py"), "2")
    ]


@pytest.mark.slow
def test_a_breakpoint_in_the_env_works_inline():
    Path("maze.py").write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\nfrom tests.tiny import Faulty\n"
        "class Maze(Faulty):\n    def reward(self, action):\n"
        "        if self.steps == 20: breakpoint()\n        return 0\n"
    )
    settings = QUICK | {"env.id": "maze.py:Maze", "actors.envs_total": 1, "stop.steps": 50}
    done = subprocess.run(
        [*COMMAND, "train", "dqn", *words(settings)],
        input="p self.steps * 1001\nc\n",
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (done.returncode, "(Pdb) 20020" in done.stdout) == (0, True)


def test_a_factory_that_asks_gets_its_place_and_no_two_open_envs_share_one(train):
    open_now, ever = set(), set()

    class Port(tiny.Noise):
        def __init__(self, actor_index, env_index):
            super().__init__()
            self.place = (actor_index, env_index)
            assert self.place not in open_now
            open_now.add(self.place)
            ever.add(self.place)

        def close(self):
            open_now.remove(self.place)

    train(
        {"actors.count": 2, "actors.envs_each": 2, "eval.every_steps": 50, "stop.steps": 200}, Port
    )
    assert (open_now, ever) == (set(), {(actor, env) for actor in range(3) for env in range(2)})


def test_an_exclusive_env_exists_once_and_never_waits_within_an_episode(train, tmp_path):
    run = train(EXCLUSIVE, env := desktop(tmp_path))
    assert len(curve(run, "eval/score")) >= 3
    assert (run.summary["episodes"], run.summary["replay_size"]) == (20, 600)
    assert distrl.evaluate(run, 3, env=env).lengths == [30] * 3


def test_numbers_in_info_become_metrics_and_can_pick_the_best_and_stop(train):
    def env():
        return gym.wrappers.TransformReward(tiny.three_doors(), lambda reward: reward - 7)

    settings = {"eval.metric": "is_success", "eval.every_steps": 200, "eval.episodes": 30}
    run = train(settings | {"stop.score": 1, "stop.steps": 20_000}, env)
    assert (run.summary["stop_reason"], run.summary["best_score"]) == ("stop.score", 1)
    assert (curve(run, "eval/is_success")[-1], curve(run, "eval/score")[-1]) == (1, -6)
    assert curve(run, "train/is_success")
    with pytest.raises(InputError, match=r"Did you mean is_success\?"):
        train(settings | {"eval.metric": "success"}, env)


def test_a_callback_sees_summaries_and_can_stop_the_run(train):
    seen = []
    run = train(
        {"stop.steps": None},
        tiny.Counter,
        callback=lambda summary: seen.append(summary) or len(seen) < 2,
    )
    assert seen[0]["env_steps"] < seen[1]["env_steps"]
    assert seen[-1] == run.summary
    assert (run.summary["status"], run.summary["stop_reason"]) == ("finished", "callback")


ENCODER = """
from torch import nn

class Encoder(nn.Sequential):
    def __init__(self, observation_space, width):
        inputs = observation_space.shape[0]
        super().__init__(nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.Dropout(0.1))

class Unflattened(nn.Module):
    def __init__(self, observation_space):
        super().__init__()

    def forward(self, observation):
        return observation[None]
"""


def test_an_own_encoder_is_trained_saved_and_still_when_acting(train):
    Path("eyes.py").write_text(ENCODER)
    run = train(
        {"network.encoder": "eyes.py:Encoder", "network.encoder_kwargs.width": 12}, tiny.three_doors
    )
    policy = distrl.load_policy(run, last=True)
    assert [policy.act(case) for case in range(3)] == [0, 1, 2]
    assert np.array_equal(policy.q_values(0), policy.q_values(0))
    norm = policy._model.module.network.encoder.body.module[1]
    assert not torch.equal(norm.running_var, torch.ones(12))
    assert not torch.equal(norm.weight, torch.ones(12))
    with pytest.raises(InputError, match=r"returned \[1, 2, 3\]"):
        train({"network.encoder": "eyes.py:Unflattened"}, tiny.three_doors)


def test_a_lone_policy_imports_no_code_unasked(train, files):
    Path("eyes.py").write_text(ENCODER)
    own_env = (
        train({"env.id": "a folder/doors.py:Doors", "stop.steps": 300}).path / "last.safetensors"
    )
    settings = {"env.id": "CartPole-v1", "network.encoder": "eyes.py:Encoder", "stop.steps": 100}
    own_encoder = train(settings | {"network.encoder_kwargs.width": 2}).path / "last.safetensors"
    del sys.modules["doors"], sys.modules["eyes"], gym.registry["Doors-v0"]
    policy = distrl.load_policy(own_env)
    assert policy.act(0) == 1
    for attempt in (
        policy.make_env,
        lambda: distrl.evaluate(own_env),
        lambda: distrl.load_policy(own_encoder),
    ):
        with pytest.raises(InputError, match="--trust-code"):
            attempt()
    assert not {"doors", "eyes"} & set(sys.modules)
    assert distrl.evaluate(own_env, trust_code=True).mean == 2
    assert distrl.evaluate(own_encoder, trust_code=True).mean > 0


def test_a_policy_asks_for_an_env_that_it_cannot_import_and_refuses_another(train):
    run = train({"stop.steps": 100}, lambda: tiny.Counter())
    with pytest.raises(InputError, match="as env="):
        distrl.evaluate(run)
    with pytest.raises(InputError, match="other spaces"):
        distrl.evaluate(run, env=tiny.three_doors)
    assert (
        f"{TINY}:Counter"
        in (train({"stop.steps": 100}, tiny.Counter).path / "config.yaml").read_text()
    )


@pytest.mark.slow
def test_a_notebook_defines_an_env_trains_restarts_and_plays(tmp_path):
    def run_in_new_kernel(*cells):
        notebook = nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(cell) for cell in cells]
        )
        nbclient.NotebookClient(notebook, timeout=200, kernel_name="python3").execute(cwd=tmp_path)
        return [cell.outputs for cell in notebook.cells]

    define = DOORS.format(neighbour="").replace("from  import PRIZE", "import distrl\nPRIZE = 2")
    settings = QUICK | {"runtime": "ray", "run_dir": "<b>run", "eval.every_steps": 500}
    _, live, shown = run_in_new_kernel(
        define, f"run = distrl.train('dqn', {settings}, env=Doors)", "run"
    )
    for outputs in (live, shown):
        assert [output.get("text") for output in outputs] == [None]
        output = outputs[0]
        assert all(
            part in output.data["text/html"] for part in ("finished", "<polyline", "&lt;b&gt;run")
        )
    play = "policy = distrl.load_policy('<b>run', env=Doors)\nenv = policy.make_env()\n"
    play += "env.step(policy.act(env.reset()[0]))[1]"
    assert run_in_new_kernel(define, play)[1][0].data["text/plain"] == "2"


def test_a_metric_that_only_a_success_reports_may_come_late_but_not_never(train):
    class Late(tiny.Counter):
        def step(self, action):
            *rest, _ = super().step(action)
            return *rest, {"length": 99} | ({"won": True} if self.state[1] > 12 else {})

    settings = {"eval.metric": "won", "eval.every_steps": 50, "eval.episodes": 2}
    run = train(settings, Late)
    assert run.summary["best_score"] > 0
    assert (set(curve(run, "eval/length")), set(curve(run, "eval/info_length"))) == ({3}, {99})
    with pytest.raises(InputError, match="won, which no episode"):
        train(settings | {"stop.steps": 100, "run_dir": "never"}, tiny.Counter)
    assert distrl.load_policy("never").act([0, 0, 0]) in (0, 1)


def test_a_file_named_like_a_standard_module_reaches_other_processes(files):
    Path("a folder/doors.py").rename("a folder/queue.py")
    sent = cloudpickle.dumps(make_plan("dqn", {"env.id": "a folder/queue.py:Doors"}).env.recipe)
    assert reward_in_a_new_process(sent) == 2


@pytest.mark.parametrize("method", ["reset", "step", "close"])
def test_an_env_that_hangs_when_first_tried_is_interrupted(method):
    hanging = type("Hanging", (tiny.Counter,), {method: lambda *_, **__: time.sleep(600)})
    with pytest.raises(RunError, match=r"(?s)within 0\.2 s.*time\.sleep"):
        make_plan("dqn", {"env.step_timeout_seconds": 0.2}, hanging)


def test_an_env_may_take_longer_to_make_than_to_step():
    plan = make_plan(
        "dqn", {"env.step_timeout_seconds": 0.2}, lambda: time.sleep(0.6) or tiny.Counter()
    )
    assert plan.env.action_space == "Discrete(2)"
