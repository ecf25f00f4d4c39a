"""The first part: right results and then speed, with the roles in one process and no Ray."""

import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from distrl import machine, registry
from distrl.envs.eval_envs import EpisodeSet, EvalEnvs
from distrl.networks import devices, graphs
from distrl.replay.flow.control import TrainJob
from distrl.replay.shard import Shard
from distrl.roles.coordinator.coordinator import Coordinator
from distrl.roles.learner.learner import Learner
from distrl.roles.learner.publisher import Publisher
from distrl.roles.messages import RolloutJob
from distrl.roles.weights import LocalStore
from distrl.runtime.plan import Plan, make_plan
from distrl.watchdog import Watchdog
from scripts.gpu_check.table import Failed, Rate, Table
from tests import tiny
from tests.tape import Tape

TD3 = f"{Path(__file__).resolve().parents[2]}/docs/examples/td3.py:Td3"
ALONE = {"runtime": "inline", "eval.every_steps": None, "checkpoint.replay": False}
SMALL = ALONE | {"network.hidden": [32], "network.convolutions": [[4, 5, 5]], "env.frame_stack": 2}
SMALL |= {"actors.envs_total": 4, "actors.sync_every_steps": 64, "agent.reward_scale": 1}
SMALL |= {"replay.warmup": 64, "replay.capacity": 1000, "replay.samples_per_insert": 8}
SMALL |= {"learner.batch_size": 32, "learner.lr": {"start": 2e-3, "end": 0, "steps": 3000}}
AGENTS: dict[str, dict[str, Any]] = {
    "dqn": {},
    "iqn": {},
    "r2d2": {"agent.sequence_steps": 4, "agent.burn_in_steps": 1, "learner.batch_size": 8},
    "ppo": {"agent.rollout_steps": 16},
    "reinforce": {"agent.round_steps": 50},
    "nec": {"stop.steps": 800, "agent.capacity": 2048, "agent.exact_entries": 2048},
    "sac": {},
    "xqc": {"replay.samples_per_insert": 16, "network.hidden": [64], "learner.lr.start": 1e-2},
    "naf": {},
    TD3: {},
}
MARK = 0.95
"""The best score is 1. Without looking at the picture, it is at most 0.88."""


def check(table: Table, device: str, is_quick: bool) -> None:
    graphs.KINDS["cpu"] = Tape
    for name in AGENTS:
        what = f"`{name.rpartition(':')[2]}` agrees with the CPU, learns and resumes"
        table.row(what, functools.partial(learns, name, device, is_quick))
    table.row("weights that are published in the background", lambda: publishes(device))
    eager = None
    for how, cache, graph in (
        ("streamed and eager", False, False),
        ("cached and eager", True, False),
        ("cached and captured", True, True),
    ):
        settings = {"learner.device": device, "learner.device_cache": cache}
        timed = functools.partial(speed, settings | {"learner.cuda_graph": graph}, is_quick)
        rate = table.row(f"`apex-atari`'s learner, {how}", timed, beside=eager)
        eager = eager if cache else rate


def machine_with(device: str) -> str:
    if device != "cpu" and (why := devices.why_missing(device) or devices.why_unusable(device)):
        raise Failed(f"it needs a GPU that works, and {why}")
    card = "no GPU" if device == "cpu" else devices.card(device)
    return f"{card}, {machine.cores()} cores, torch {torch.__version__}"


class Roles:
    """One of each, which take turns."""

    def __init__(self, plan: Plan, state: Any = None) -> None:
        store, self.coordinator = LocalStore(), Coordinator(plan.coordinator)
        self.shards = shards = [
            Shard(plan.shard(0, Path())) for _ in range(plan.coordinator.shards)
        ]
        self.learner = Learner(
            plan.learner,
            store,
            lambda asked: [shards[index].sample(*request) for index, request in asked.items()],
            self.coordinator.published,
            state=state,
            has_threads=True,
        )
        self.actor = plan.actor.open(0, store, lambda *one: shards[0].insert(*one), Watchdog())
        self.coordinator.start(self.learner.start())

    def act(self) -> None:
        if isinstance(job := self.coordinator.next_rollout(0), RolloutJob):
            self.coordinator.finish_rollout(self.actor.play(job, lambda: False))

    def train(self) -> Any:
        """Returns the last report."""
        while not self.coordinator.stop_reason:
            self.act()
            if isinstance(job := self.coordinator.next_train_job(), TrainJob):
                report = self.learner.learn(self.learner.loader.fetch(job), lambda: False)
                self.coordinator.finish_train_job(report)
        return self.learner.finish()


def learns(name: str, device: str, is_quick: bool) -> str:
    """The cache and the graph are asked for, so a start-up comparison that fails is an error."""
    settings = SMALL | {"stop.steps": 3000, "stop.score": None} | AGENTS[name]
    settings |= {"stop.steps": 160} if is_quick else {}
    env = _game(is_discrete="discrete" in registry.find(name).actions)
    on_cpu = make_plan(name, settings | {"learner.device": "cpu", "learner.cuda_graph": False}, env)
    asked = {"learner.device": device, "learner.device_cache": True}
    asked |= {"learner.cuda_graph": not on_cpu.agent.why_eager}
    report = Roles(make_plan(name, settings | asked, env)).train()
    resumed, rng = Roles(on_cpu, report.state).learner, np.random.default_rng(0)
    envs = EvalEnvs(on_cpu.env.recipe, on_cpu.env.recipe.open(1, rng))
    played = envs.play(
        lambda rngs: resumed.model.acting(False, rngs), EpisodeSet(0, 0, range(30)), 2
    )
    score = statistics.fmean(one.score for one in played)
    if not resumed.updates or not (is_quick or score >= MARK):
        raise Failed(f"it scores {score:.2f} of 1 after {resumed.updates:,} updates")
    how = ["cached"] * report.device.cache + ["captured" if report.device.graph else "eager"]
    return f"{score:.2f} of 1 after {resumed.updates:,} updates, {' and '.join(how)}"


def publishes(device: str) -> str:
    plan = make_plan("dqn", ALONE | {"network.hidden": [1024, 1024]}, tiny.Noise)
    model, announced = plan.agent.model(torch.device(device)), []
    publisher = Publisher(model, model.device, LocalStore(), announced.append, has_thread=True)
    for version in range(1, 11):
        for tensor in model.module.state_dict().values():
            tensor.fill_(version)
        publisher.publish(version, is_reported=True)
    publisher.wait()
    for weights in announced:
        if any((one != weights.version).any() for one in weights.arrays["weights"][1].values()):
            raise Failed(f"version {weights.version} holds parts of another")
    return f"all {len(announced)} versions are whole"


def speed(settings: dict[str, Any], is_quick: bool) -> Rate:
    """With a full replay, and a loader that fetches ahead as it does on Ray."""
    steps, size, seconds = (400, 4, 0.3) if is_quick else (10_000, 512, 4)
    size = min(size, 32) if settings["learner.device"] == "cpu" else size
    settings |= {"replay.capacity": steps, "replay.warmup": steps, "learner.batch_size": size}
    settings |= {"learner.batches_per_call": 2} if is_quick else {}
    settings |= {"env.frame_stack": 4, "actors.envs_total": 8}
    roles = Roles(make_plan("apex-atari", ALONE | settings, Squares))
    while not isinstance(job := roles.coordinator.next_train_job(), TrainJob):
        roles.act()
    learner = roles.learner
    learner.learn(learner.loader.fetch(job), lambda: False)
    with ThreadPoolExecutor(1) as ahead:
        fetched, first = ahead.submit(learner.loader.fetch, job), learner.updates
        started = time.perf_counter()
        while (took := time.perf_counter() - started) < seconds:
            prefetched, fetched = fetched.result(), ahead.submit(learner.loader.fetch, job)
            learner.learn(prefetched, lambda: False)
    return Rate((learner.updates - first) / took, f"batches of {size} a second")


class Squares(tiny.Noise):
    """Frames of Atari's size, which also compress well."""

    action_space = spaces.Discrete(9)

    def __init__(self) -> None:
        super().__init__((84, 84), "uint8", longest=1000)

    def observe(self) -> Any:
        cells = 255 * (self.np_random.random((12, 12)) < 0.05)
        return cells.astype(np.uint8).repeat(7, 0).repeat(7, 1)


class _LevelBowl(tiny.Bowl):
    def step(self, action: Any) -> Any:
        observation, reward, *rest = super().step(action)
        return observation, reward - 1 - self.case, *rest


def _game(is_discrete: bool) -> Callable[[], Any]:
    """One step, whose best action the picture tells."""
    space, kind = (
        spaces.Box(0, 255, (20, 20, 3), np.uint8),
        tiny.Match if is_discrete else _LevelBowl,
    )
    return lambda: kind(space, lambda case: np.tile(np.uint8(255 * np.eye(3)[case]), (20, 20, 1)))
