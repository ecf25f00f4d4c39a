"""The coordinator, driven by stand-ins for roles of any speed."""

import heapq

import pytest

from distrl.config.settings import EvalSettings, ReplaySettings, StopSettings
from distrl.envs.records import Episode
from distrl.replay.samples import ShardStatus
from distrl.roles.coordinator import Coordinator, CoordinatorSpec
from distrl.roles.messages import (
    Evaluation,
    EvaluationReport,
    Lesson,
    LessonReport,
    Stop,
    Turn,
    TurnReport,
)
from distrl.roles.weights import Weights


def started(actors=1, shards=1, ratio=8, warmup=100, every=None, **stop):
    replay = ReplaySettings(samples_per_insert=ratio, warmup=warmup)
    spec = CoordinatorSpec(
        actors, 1, 50, shards, 32, 4, replay, EvalSettings(every_steps=every), StopSettings(**stop)
    )
    coordinator = Coordinator(spec)
    coordinator.start(LessonReport(Weights()))
    return coordinator


def report(steps, inserted, actor=0, shard=0, version=0):
    return TurnReport(
        actor, steps, [], version, 0.0, ShardStatus(shard, inserted, 0, 1.0, inserted, 0)
    )


@pytest.mark.parametrize(("actors", "shards"), [(1, 1), (40, 7)])
@pytest.mark.parametrize(("step_seconds", "update_seconds"), [(1e-5, 1), (1, 1e-5)])
def test_the_ratio_holds_whichever_side_is_slow(actors, shards, step_seconds, update_seconds):
    coordinator, now, busy = started(actors, shards, steps=20_000), 0.0, []
    inserted, updates = [0] * shards, 0
    while not coordinator.stop_reason:
        for role in set(range(-1, actors)) - {role for _, role, _ in busy}:
            job = coordinator.next_lesson() if role < 0 else coordinator.next_turn(role)
            if job:
                seconds = job.batches * update_seconds if role < 0 else job.steps * step_seconds
                heapq.heappush(busy, (now + seconds, role, job))
        assert busy, "deadlock"
        now, role, job = heapq.heappop(busy)
        if role < 0:
            updates += job.batches
            coordinator.finish_lesson(LessonReport(Weights(updates)))
        else:
            inserted[role % shards] += job.steps
            coordinator.finish_turn(report(job.steps, inserted[role % shards], role, role % shards))
        if coordinator.limiter.started:
            assert 0 <= coordinator.limiter.balance <= coordinator.limiter.slack
    assert sum(inserted) == 20_000
    assert updates == 8 * (20_000 - 100) // 32


def test_one_item_short_of_the_warm_up_only_actors_move():
    coordinator = started(warmup=100)
    coordinator.finish_turn(report(5000, inserted=99))
    assert coordinator.next_lesson() is None
    assert isinstance(coordinator.next_turn(0), Turn)
    coordinator.finish_turn(report(1, inserted=100))
    coordinator.finish_turn(report(4, inserted=104))
    assert coordinator.next_lesson() == Lesson(1, [1.0], 5005)


def test_policy_lag_is_the_updates_made_since_the_weights_acted_on():
    coordinator = started(ratio=None, warmup=1)
    coordinator.finish_turn(report(1, inserted=1))
    coordinator.next_lesson()
    coordinator.finish_lesson(LessonReport(Weights(9)))
    coordinator.snapshot()
    coordinator.finish_turn(report(10, inserted=11, version=4))
    assert coordinator.snapshot().policy_lag == 5


def test_the_best_weights_are_those_that_were_evaluated_and_the_last_are_evaluated_too():
    coordinator = started(ratio=None, warmup=1, every=10)

    def learn(version):
        coordinator.next_lesson()
        coordinator.finish_lesson(LessonReport(Weights(version)))

    coordinator.finish_turn(report(9, inserted=9))
    assert coordinator.next_evaluation() is None
    coordinator.finish_turn(report(25, inserted=34))
    learn(1)
    job = coordinator.next_evaluation()
    learn(2)
    coordinator.finish_evaluation(EvaluationReport(job, [Episode(0, 5.0, 1, {})], 0.0))
    assert coordinator.next_evaluation() is None
    assert coordinator.snapshot().best.version == 1
    coordinator.stop("stop.steps", hurried=False)
    assert coordinator.next_evaluation() == Evaluation(Weights(2), 34)
    assert coordinator.next_evaluation() is Stop.STOP
