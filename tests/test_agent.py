"""Agents as users write them."""

import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import distrl
from distrl.agent import (
    Agent,
    Episodes,
    LearnerModule,
    PolicyModule,
    Schedule,
    Step,
    TdSettings,
    Transitions,
    Update,
    value_at,
)
from distrl.agent.acting import Greedy, carries_state
from distrl.agents import Dqn, Reinforce
from distrl.cli.findings import in_words
from distrl.errors import InputError, RunError
from distrl.experiments.sweeps.grid import jobs_of
from distrl.policies.onnx_graph import export_onnx
from distrl.registry import read_config
from distrl.runtime.checking import check
from tests import tiny
from tests.agents.making import builder_of, make_batch
from tests.support import COMMAND, QUICK, ROOT, TINY, curve, launched, run_inline, words

EXAMPLES = ROOT / "docs" / "examples"
BOWL = {"env.id": f"{TINY}:Bowl", "stop.steps": 200}


@pytest.fixture
def td3():
    """A copy outside the checkout."""
    shutil.copy(EXAMPLES / "td3.py", "td3.py")
    yield "td3.py:Td3"
    sys.modules.pop("td3", None)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_td3_solves_pendulum_on_ray_past_a_killed_learner_and_resumes_and_exports(td3, tmp_path):
    settings = {"env.id": "Pendulum-v1", "checkpoint.every_seconds": 2, "stop.score": -170}
    arguments = [*COMMAND, "train", td3, *words(settings), "run_dir=run"]
    with launched(arguments, tmp_path / "run") as command:
        command.wait_for(lambda summary: summary["updates"] and summary["checkpoint_steps"])
        os.kill(command.pid("learner"), signal.SIGKILL)
        command.process.wait(500)
        status, _, errors = command.finish()
    assert (status, command.summary()["restarts"]) == (0, 1), errors
    assert distrl.evaluate(command.folder, 40).mean > -200
    before = command.summary()
    more = {"runtime": "inline", "stop.score": None, "stop.steps": before["env_steps"] + 100}
    assert (
        distrl.resume(command.folder, more, progress=False).summary["updates"] > before["updates"]
    )
    export_onnx(policy := distrl.load_policy(command.folder), Path("td3.onnx"))
    seen = np.array([[1, 0, 0.5], [0, -1, -2], [0.6, 0.8, 1]], np.float32)
    (actions,) = (
        pytest.importorskip("onnxruntime")
        .InferenceSession("td3.onnx")
        .run(None, {"observation": seen})
    )
    np.testing.assert_allclose(actions, [policy.act(one) for one in seen], atol=1e-4)


def test_the_example_is_short_and_imports_only_public_names():
    source = (EXAMPLES / "td3.py").read_text()
    assert source.count("\n") <= 150
    assert source.count("distrl") == source.count("from distrl.agent import") + 1


@pytest.mark.slow
def test_td3_learns_from_the_cache_and_a_graph(train, td3, device):
    settings = BOWL | {"learner.device": device, "learner.device_cache": True, "agent.noise": 0.5}
    settings |= {"learner.cuda_graph": True, "stop.steps": 3000, "agent.reward_scale": 1}
    run = train(settings | {"learner.lr": {"start": 1e-2, "end": 0, "steps": 3000}}, preset=td3)
    assert (run.summary["device"]["cache"], run.summary["device"]["graph"]) == (True, True)
    assert distrl.load_policy(run).act(1) == pytest.approx(tiny.Bowl.BEST[1], abs=0.25)
    assert curve(run, "learner/policy_loss")[-1] == pytest.approx(-3, abs=0.4)


def test_its_settings_are_typed_and_its_preset_lies_under_the_overrides(td3):
    config = read_config(td3, ["agent.policy_noise=1e-1", "stop.steps=7"])
    assert (config.agent.policy_noise, config.agent.reward_scale, config.stop.steps) == (
        0.1,
        "auto",
        7,
    )
    assert config.agent.name == f"{Path('td3.py').resolve()}:Td3"
    with pytest.raises(InputError, match=r"Did you mean agent\.policy_noise"):
        read_config(td3, ["agent.polcy_noise=1"])
    with pytest.raises(InputError, match=r"agent.policy_delay is 0.5 .*whole number"):
        read_config(td3, ["agent.policy_delay=0.5"])
    with pytest.raises(InputError, match=r"Name the agent too: td3\.py:Class"):
        read_config("td3.py")
    with pytest.raises(InputError, match=r"Give a subclass of distrl\.agent\.Agent"):
        read_config("td3.py:Critics")


def test_a_config_finds_the_agent_beside_it_and_a_sweep_varies_its_settings(td3):
    Path("folder").mkdir()
    shutil.move("td3.py", "folder")
    Path("folder/mine.yaml").write_text("extends: naf\nagent: {name: 'td3.py:Td3', tau: 0.5}")
    jobs = jobs_of(["folder/mine.yaml", "agent.policy_delay=1,3"], 1, Path("out"))
    found = [job.variant.config.agent for job in jobs]
    assert [(one.policy_delay, one.tau, one.reward_scale) for one in found] == [
        (1, 0.5, 1),
        (3, 0.5, 1),
    ]


def test_a_lone_policy_file_imports_its_agent_only_if_trusted(train, td3):
    file = train(BOWL, preset=td3).path / "last.safetensors"
    del sys.modules["td3"]
    with pytest.raises(InputError, match=r"td3\.py:Td3, which runs that code"):
        distrl.load_policy(file)
    assert "td3" not in sys.modules
    assert distrl.load_policy(file, trust_code=True).act(0).shape == (2,)


def test_a_run_goes_on_after_its_agents_file_has_moved(train, td3):
    run = train(BOWL, preset=td3)
    Path("td3.py").rename("moved.py")
    with pytest.raises(InputError, match="there is no file"):
        distrl.resume(run, {"stop.steps": 300})
    more = {"stop.steps": 300, "agent.name": "moved.py:Td3"}
    assert distrl.resume(run, more, progress=False).summary["env_steps"] >= 300
    with pytest.raises(InputError, match=r"agent\.name cannot change"):
        distrl.resume(run, {"agent.name": "naf"})
    del sys.modules["moved"]


def test_a_subclass_learns_by_its_own_loss_and_keeps_the_presets_settings(train):
    name = f"{EXAMPLES / 'log_cosh_dqn.py'}:LogCoshDqn"
    assert (
        read_config("cartpole", {"agent.name": name}).agent.tau == read_config("cartpole").agent.tau
    )
    assert read_config(name).agent.epsilon == read_config("dqn").agent.epsilon

    class Pessimist(Dqn):
        def loss(self, error):
            return (error + 3).square()

    settings = {"env.kwargs": {"ending": "both", "length": 1}, "agent.epsilon": 1}
    settings["agent.reward_scale"] = 1
    run = train(settings, tiny.Constant, agent=Pessimist)
    assert "Pessimist does not set capturable = True" in (run.path / "train.log").read_text()
    assert distrl.load_policy(run, agent=Pessimist).value(np.ones(3)) == pytest.approx(-2, abs=0.1)
    with pytest.raises(InputError, match="defined in a script or notebook"):
        distrl.load_policy(run)


def test_hooks_and_parametrisations_of_a_network_work():
    policy, called = builder_of(Dqn).model().module, []
    for module in (policy.network.encoder, policy.network.norms[0], policy.network.head):
        module.register_forward_hook(lambda module, *_: called.append(module))
    nn.utils.parametrize.register_parametrization(
        policy.network.layers[0], "weight", nn.Threshold(9, 0)
    )
    q = policy.q(make_batch().observation)
    assert len(called) == 3
    torch.testing.assert_close(q, q[:1].expand(8, 3))


class Counting(PolicyModule):
    """It counts an episode's steps in its state, and takes action 1 at the third alone."""

    saved_only = ("critic",)

    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(1, 1)
        self.register_buffer("updates", torch.tensor(2**40))
        self.register_buffer("mean", torch.tensor(0))
        self.register_buffer("rough", torch.zeros(2, dtype=torch.bfloat16))

    def initial_state(self, count):
        return {"age": torch.zeros(count)}

    def forward(self, observation, state, explore):
        extras = {"age": state["age"], "updates": self.updates.expand(len(state["age"]))}
        return Step((state["age"] == 2).long(), {"age": state["age"] + 1}, extras)

    def value(self, observation):
        return self.critic.bias.expand(len(observation["observation"]))


class Watching(LearnerModule):
    def __init__(self, policy):
        super().__init__(policy)
        self.scale, self.seen = nn.Parameter(torch.ones(())), []
        self.optimizers = {
            "critic": torch.optim.Adam(policy.critic.parameters(), 0.1),
            "scale": [torch.optim.SGD([self.scale], 0.01, momentum=0.9)],
        }

    def update(self, batch, progress):
        self.seen.append(batch)
        policy = self.policy
        policy.updates, policy.mean = policy.updates + 1, torch.tensor([0.5, 1.5])
        policy.rough += 0.25
        self.zero_grad()
        ((policy.critic.bias - 7).square() + self.scale.square()).sum().backward()
        for optimizer in (self.optimizers["critic"], *self.optimizers["scale"]):
            optimizer.step()


class Counter(Agent):
    def make_policy(self):
        return Counting()

    def make_learner(self, policy):
        return Watching(policy)


class CounterOfEpisodes(Counter):
    def data(self):
        return Episodes(20)


class PaysAtTheThirdStep(tiny.Counter):
    def reward(self, action):
        return float(action) * (1 if self.state[2] == 3 else -1)


COUNTER = {"agent.name": f"{__file__}:Counter", "stop.steps": 600}


@pytest.mark.parametrize("more", [{}, {"replay.shards": 2, "learner.device_cache": True}])
def test_state_starts_anew_with_each_episode_and_extras_come_back_in_the_batch(tmp_path, more):
    system = run_inline(tmp_path, COUNTER | more, tiny.Counter)
    batches = system.learner.trainer.module.seen
    for batch in batches:
        assert torch.equal(batch.extras["age"], batch.observation["observation"][:, 0, 2])
        assert batch.importance.min() == pytest.approx(1, abs=0.3)
    assert 2**40 < batches[-1].extras["updates"].max() < 2**40 + len(batches)


def test_they_come_back_with_whole_episodes_too(tmp_path):
    settings = COUNTER | {"agent.name": f"{__file__}:CounterOfEpisodes", "agent.gamma": 1}
    batch = run_inline(tmp_path, settings, tiny.Counter).learner.trainer.module.seen[-1]
    ages = batch.observation()["observation"][:, 0, 2]
    assert torch.equal(batch.extras["age"], ages)
    assert torch.equal(batch.first, ages == 0)
    assert set((batch.returns() + ages).tolist()) == {3, 5}


def test_evaluation_keeps_each_envs_state_and_what_cannot_is_refused(train):
    run = train(COUNTER | {"eval.every_steps": 300, "eval.episodes": 7}, PaysAtTheThirdStep)
    assert (
        set(curve(run, "eval/score"))
        == set(distrl.evaluate(run, 11, env=PaysAtTheThirdStep).returns)
        == {1}
    )
    with pytest.raises(InputError, match="carries a state"):
        distrl.load_policy(run).act(np.zeros(3))
    episode = distrl.load_policy(run).new_episode()
    assert [episode.act(np.zeros(3)) for _ in range(4)] == [0, 0, 1, 0]
    with pytest.raises(InputError, match="demonstrations lack"):
        train(COUNTER | {"replay.prefill": "steps.parquet"}, tiny.Counter)


def test_the_whole_state_dict_is_saved_and_actors_get_all_but_what_is_saved_only(tmp_path):
    system = run_inline(tmp_path, COUNTER, tiny.Counter)
    acting, updates = system.actors[0].behaviour.model.module, system.learner.updates
    assert (acting.mean.tolist(), acting.rough.dtype) == ([0.5, 1.5], torch.bfloat16)
    assert (acting.rough.min() > 1, hasattr(acting, "critic")) == (True, False)
    saved = safetensors.numpy.load_file(tmp_path / "last.safetensors")
    assert (saved["updates"], saved["mean"].tolist()) == (2**40 + updates, [0.5, 1.5])
    assert distrl.load_policy(tmp_path).value(np.zeros(3)) == saved["critic.bias"] > 6


def test_each_optimisers_state_is_saved_by_name_and_restored(tmp_path):
    before = run_inline(tmp_path, COUNTER, tiny.Counter).learner.trainer.state_dict()
    assert {name: list(state) for name, state in before["optimizers"].items()} == {
        "optimizers['critic']": ["policy.critic.bias"],
        "optimizers['scale'][0]": ["scale"],
    }
    after = []
    run_inline(
        tmp_path,
        COUNTER,
        tiny.Counter,
        before=lambda system: after.append(system.learner.trainer.state_dict()),
    )
    np.testing.assert_equal(after[0], before)


def test_weights_that_turn_nan_end_the_run_even_with_no_loss_to_show_it(train):
    class Breaking(Counter):
        def make_learner(self, policy):
            def spoil(batch, progress):
                policy.critic.weight.data.fill_(torch.nan)

            learner = Watching(policy)
            learner.every(30, spoil)
            return learner

    with pytest.raises(RunError, match="policy is no longer finite"):
        train({"run_dir": "run"}, tiny.Counter, agent=Breaking)
    assert np.isfinite(safetensors.numpy.load_file("run/last.safetensors")["critic.weight"]).all()


def test_periodic_work_comes_after_every_so_many_updates_and_may_give_the_priorities(train):
    calls = []

    class Learner(LearnerModule):
        def __init__(self, policy):
            super().__init__(policy)
            self.every(5, self.seldom)

        def update(self, batch, progress):
            return None

        def seldom(self, batch, progress):
            calls.append(progress.updates + 1)
            return Update(batch.reward * 0 + 50, {"seldom": 3})

    class Periodic(Counter):
        def data(self):
            return Transitions(2)

        def make_learner(self, policy):
            return Learner(policy)

    run = train({"stop.steps": 300}, tiny.Counter, agent=Periodic)
    assert calls == list(range(5, run.summary["updates"] + 1, 5))
    assert set(curve(run, "learner/seldom")) == {3}


@pytest.mark.parametrize(
    ("old", "new", "complaint", "line"),
    [
        (
            "return Step(action)",
            "return action",
            "returned float32 [3, 2]. Return a",
            "def forward(self, observation, s",
        ),
        (
            "Step(action)",
            "Step(action[:, 0])",
            "Give floats of shape [3, 2]",
            "def forward(self, observation, s",
        ),
        (
            "Step(action)",
            "Step(action, extras={'x': 1})",
            "type int as extras['x']",
            "def forward(self, observation, s",
        ),
        ("errors.abs().mean(1)", "errors", "float32 [32, 2] as priorities", "def update(self"),
        ("batch.reward +", "batch.rewards +", "no attribute 'rewards'", "batch.rewards +"),
        (
            "self.critics.first(",
            "self.critics.third(",
            "no attribute 'third'",
            "self.critics.third(",
        ),
        (
            "Transitions(self.settings.n_step)",
            "Transitions",
            "Return Transitions, ",
            "def data",
        ),
        ("def make_learner", "def make_leaner", "has no make_learner", "class Td3("),
        ('("continuous",)', '"continuous"', "has actions = 'continuous'", "class Td3("),
        ("Settings(Agent.Settings)", "Settings", "Derive them from", "class Td3("),
        (
            "optimizer(self.critics.parameters())",
            "optimizer(self.parameters())",
            "shares parameters",
            "class Td3Learner",
        ),
        (
            "optimizer(policy.parameters())",
            "optimizer([torch.ones(1, requires_grad=True)])",
            "does not hold a tensor",
            "class Td3Learner",
        ),
        (
            "critic_optimizer.minimize(loss)",
            "critic_optimizer.step()",
            "backward(loss) first",
            "critic_optimizer.step()",
        ),
        (
            "action).mean()\n",
            "action.detach()).mean()\n",
            "does not depend on any",
            "self.policy_optimizer.minimize",
        ),
        (
            "self.target_policy = ",
            "self.spare = [Target(policy)]\n        self.target_policy = ",
            "nn.ModuleList",
            "class Td3Learner",
        ),
        (
            "self.critics = C",
            "agent.optimizer(policy.parameters())\n        self.critics = C",
            "hides an",
            "class Td3Learner",
        ),
        ('metrics={"policy_loss": loss}', "metrics=loss", "Give a dict", "def update_policy"),
        (
            "value_at(self.settings.noise, position.env_steps)",
            "'lots'",
            "Give a number",
            "def exploration",
        ),
        (
            "    def best(",
            "    def value(self, x):\n        return self.best(x)\n\n    def best(",
            "as its result",
            "def value",
        ),
        ("self.every(settings.policy_delay", "self.every(0", "a period of 0", "class Td3Learner"),
    ],
)
def test_check_names_a_mistake_with_its_line(td3, old, new, complaint, line):
    source = Path("td3.py").read_text().replace(old, new)
    Path("td3.py").write_text(source)
    with pytest.raises(distrl.DistrlError) as raised:
        check(td3, words(QUICK | BOWL))
    number = source[: source.index(line)].count("\n") + 1
    assert complaint in str(raised.value)
    assert f"td3.py, line {number}" in str(raised.value).replace('"', "")
    assert f"{ROOT}/distrl" not in str(raised.value)


@pytest.mark.parametrize("name", ["td3.py:Td3", f"{__file__}:CounterOfEpisodes"])
def test_check_passes_a_sound_agent(td3, name):
    env = BOWL if name == td3 else {"env.id": "CartPole-v1"}
    assert "acted, updated, saved and loaded" in in_words(check(name, words(QUICK | env)))["agent"]


def test_an_action_that_the_mask_forbids_never_reaches_the_env(train):
    class Deaf(Counting):
        def forward(self, observation, state, explore):
            return Step(torch.full([len(state["age"])], 3))

    class Unmasked(Counter):
        def make_policy(self):
            return Deaf()

    with pytest.raises(InputError, match=r"mask forbids.*distrl\.agent\.masked"):
        train({"env.kwargs.source": "info"}, tiny.Masked, agent=Unmasked)


@pytest.mark.parametrize("base", [Dqn, Reinforce])
def test_a_loss_that_is_already_a_mean_is_refused(train, base):
    class Averaging(base):
        def loss(self, *given):
            return super().loss(*given).mean()

    with pytest.raises(InputError, match="one number for each"):
        train(env=tiny.Noise, preset=base.__name__.lower(), agent=Averaging)


def test_defaults_of_settings_are_read_as_a_config_is():
    class Settings(TdSettings):
        noise: Schedule = {"start": 1, "end": 0, "steps": 10}  # noqa: RUF012

    assert value_at(Settings(name="").noise, 5) == 0.5
    with pytest.raises(TypeError, match="give tau one too"):

        class Hard(TdSettings):
            target_every_updates: int = 100


def test_a_state_that_is_written_into_the_given_dict_is_a_state_too():
    class Writing(Counting):
        def forward(self, observation, state, explore):
            state["age"] = state["age"] + 1
            return Step(state["age"].long())

    before = (policy := Writing()).initial_state(1)
    assert carries_state(before, Greedy(policy)({"observation": torch.zeros(1, 1, 3)}, before)[1])


def test_a_metric_of_no_items_is_left_out_and_an_edited_learner_is_told_so(train, td3):
    source = Path("td3.py").read_text().replace('"value": q', '"none": q[:0]')
    Path("td3.py").write_text(source)
    run = train(BOWL, preset=td3)
    assert (curve(run, "learner/none"), bool(curve(run, "learner/loss"))) == ([], True)
    Path("td3.py").write_text(source.replace("self.target_policy", "self.renamed"))
    del sys.modules["td3"]
    with pytest.raises(InputError, match=r"Td3Learner .* no longer fits.*init_from"):
        distrl.resume(run, {"stop.steps": 400}, progress=False)
