"""The coordinator's process, called directly, without Ray."""

import asyncio

import pytest

from distrl.config.settings import EvalSettings, ReplaySettings, StopSettings
from distrl.replay.flow.control import FlowSpec, RolloutReport
from distrl.replay.flow.stream import StreamControl
from distrl.replay.samples import ShardStatus
from distrl.roles.coordinator.coordinator import Coordinator, CoordinatorSpec
from distrl.roles.messages import RolloutJob, Stop, TrainReport
from distrl.roles.shares import EnvShares
from distrl.roles.weights import Weights
from distrl.runtime.ray.launch import startup

startup.import_ray()
from distrl.runtime.ray.workers import services  # noqa: E402

LEARNER = ("learner", 0, 0)


async def settled():
    for _ in range(5):
        await asyncio.sleep(0)


async def all_waiting(actors):
    """Actor 0 has used up the slack, and the learner has yet to learn from its steps."""
    flow = StreamControl(FlowSpec(ReplaySettings(samples_per_insert=1, warmup=1), 1, 10, 10))
    spec = CoordinatorSpec(
        actors, EnvShares(1, 1), flow, EvalSettings(every_steps=None), StopSettings()
    )
    process = services.CoordinatorProcess(spec, None)
    await process.start(TrainReport(0, Weights()))
    await process.offer_shard("shard", ShardStatus(0, 1, 1, 1.0, 1, 0))
    await process.report(("actor", 0, 0), RolloutReport(0, 10 + 20 * actors, [], 0, 0.0))
    asks = [asyncio.create_task(process.next_job(("actor", i, 0), None)) for i in range(actors)]
    await settled()
    assert not any(ask.done() for ask in asks)
    return process, asks


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr(services, "LONGEST_WAIT", 1000)


@pytest.mark.parametrize("actors", [36, 3600])
def test_a_report_tries_two_of_the_actors_that_wait_however_many_they_are(actors, monkeypatch):
    async def play():
        process, asks = await all_waiting(actors)
        tried, real = [], Coordinator.next_rollout
        monkeypatch.setattr(Coordinator, "next_rollout", lambda *a: tried.append(a[1]) or real(*a))
        for _ in range(3):
            await process.next_job(LEARNER, None)
            await settled()
        assert tried == [0, 1, 1, 2, 2, 3]
        assert [type(ask.result()) for ask in asks if ask.done()] == [RolloutJob] * 3

    asyncio.run(play())


def test_an_actor_in_the_line_hears_at_once_that_it_is_dismissed_retired_or_stopped():
    async def play():
        process, asks = await all_waiting(6)
        await process.dismiss(("actor", 2, 0))
        await process.status(services.StatusRequest(actors=5))
        await settled()
        assert [index for index, ask in enumerate(asks) if ask.done()] == [2, 5]
        await process.stop("SIGTERM")
        await settled()
        assert [ask.result() for ask in asks] == [Stop.STOP] * 6

    asyncio.run(play())
