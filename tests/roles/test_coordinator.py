"""The coordinator, driven by stand-ins for roles of any speed."""

import dataclasses
import heapq
import time

import pytest

from distrl.agent import Episodes, Rollouts, Transitions
from distrl.config.settings import EvalSettings, ReplaySettings, StopSettings
from distrl.envs.stepping.records import Episode
from distrl.replay.flow.control import FlowSpec, RolloutReport, TrainJob
from distrl.replay.samples import ShardStatus
from distrl.roles.coordinator.coordinator import Coordinator, CoordinatorSpec
from distrl.roles.messages import Best, EvaluationReport, RolloutJob, Stop, TrainReport
from distrl.roles.shares import EnvShares
from distrl.roles.tally import Score
from distrl.roles.weights import Weights


def learned(updates):
    return TrainReport(updates, Weights(updates, updates))


def started(actors=1, shards=1, ratio=8, warmup=100, every=None, rounds=None, **stop):
    replay = ReplaySettings(samples_per_insert=ratio, warmup=warmup)
    flow = (rounds or Transitions()).flow(
        FlowSpec(replay, shards * (not rounds), 50, 32 if not rounds else 1, 4, is_parallel=True)
    )
    spec = CoordinatorSpec(
        actors, EnvShares(1, 1), flow, EvalSettings(every_steps=every), StopSettings(**stop)
    )
    coordinator = Coordinator(spec)
    coordinator.start(learned(0))
    return coordinator


def report(steps, inserted, actor=0, shard=0, version=0):
    return RolloutReport(
        actor, steps, [], version, 0.0, [ShardStatus(shard, inserted, 0, 1.0, inserted, 0)]
    )


@pytest.mark.parametrize(("actors", "shards"), [(1, 1), (40, 7)])
@pytest.mark.parametrize(("step_seconds", "update_seconds"), [(1e-5, 1), (1, 1e-5)])
def test_the_ratio_holds_whichever_side_is_slow(actors, shards, step_seconds, update_seconds):
    coordinator, now, busy = started(actors, shards, steps=20_000), 0.0, []
    inserted, updates = [0] * shards, 0
    while not coordinator.stop_reason:
        for role in set(range(-1, actors)) - {role for _, role, _ in busy}:
            job = coordinator.next_train_job() if role < 0 else coordinator.next_rollout(role)
            if job:
                seconds = job.batches * update_seconds if role < 0 else job.steps * step_seconds
                heapq.heappush(busy, (now + seconds, role, job))
        assert busy, "deadlock"
        now, role, job = heapq.heappop(busy)
        if role < 0:
            updates += job.batches
            coordinator.finish_train_job(learned(updates))
        else:
            inserted[role % shards] += job.steps
            coordinator.finish_rollout(
                report(job.steps, inserted[role % shards], role, role % shards)
            )
        if coordinator.flow.limiter.started:
            assert 0 <= coordinator.flow.limiter.balance <= coordinator.flow.limiter.slack
    assert sum(inserted) == 20_000
    assert updates == 8 * (20_000 - 100) // 32


def test_one_item_short_of_the_warm_up_only_actors_move():
    coordinator = started(warmup=100)
    coordinator.finish_rollout(report(5000, inserted=99))
    assert coordinator.next_train_job() is None
    assert isinstance(coordinator.next_rollout(0), RolloutJob)
    coordinator.finish_rollout(report(1, inserted=100))
    coordinator.finish_rollout(report(4, inserted=104))
    assert coordinator.next_train_job() == TrainJob(5005, 1, [1.0])


def test_policy_lag_is_the_updates_made_since_the_weights_acted_on():
    coordinator = started(ratio=None, warmup=1)
    coordinator.finish_rollout(report(1, inserted=1))
    coordinator.next_train_job()
    coordinator.finish_train_job(learned(9))
    coordinator.status()
    coordinator.finish_rollout(report(10, inserted=11, version=4))
    assert coordinator.status().policy_lag == 5


def test_the_best_weights_are_those_that_were_evaluated_and_the_last_are_evaluated_too():
    coordinator = started(ratio=None, warmup=1, every=10)

    def learn(version):
        coordinator.next_train_job()
        coordinator.finish_train_job(learned(version))

    coordinator.finish_rollout(report(9, inserted=9))
    assert coordinator.next_evaluation() is None
    coordinator.finish_rollout(report(25, inserted=34))
    learn(1)
    job = coordinator.next_evaluation()
    learn(2)
    done, best = [Episode(0, 5.0, 1, {})], Best(job.weights, False, Score(5.0))
    coordinator.finish_evaluation(EvaluationReport(job, 0.0, [], True, done, best=best))
    best = Best(job.weights, False, Score(5.0), env_steps=job.env_steps)
    assert coordinator.next_evaluation() is None
    assert coordinator.status().best.weights.version == 1
    coordinator.finish_rollout(report(1, inserted=35))
    coordinator.stop("stop.steps", hurried=False)
    assert coordinator.next_evaluation() is None
    coordinator.finish_learning(TrainReport(2, Weights(2, 2), has_learned=False))
    job = coordinator.next_evaluation()
    assert (job.weights, job.env_steps, job.best) == (Weights(2, 2), 35, best)
    coordinator.finish_evaluation(EvaluationReport(job, 0.0, [], True, done))
    final = coordinator.next_evaluation()
    assert (final.best, final.others) == (best, [Weights(2, 2)])
    assert coordinator.next_evaluation() is Stop.STOP


@pytest.mark.parametrize("lag", [0, 2])
def test_rounds_wait_for_a_late_actor_and_bound_the_lag(lag):
    coordinator = started(actors=2, rounds=Episodes(steps=10, max_lag=lag))

    def deliver(actor, name):
        coordinator.finish_rollout(RolloutReport(actor, 5, [], 0, 0.0, chunk=name))

    assert coordinator.next_rollout(0).steps == 5
    quick = 0
    while coordinator.next_rollout(1):
        deliver(1, f"quick {quick}")
        quick += 1
    assert quick == 2 * (lag + 1) - 1
    assert coordinator.next_train_job() is None
    deliver(0, "late")
    assert coordinator.next_train_job().chunks == ["quick 0", "late"]
    assert coordinator.next_rollout(0) is None
    coordinator.finish_train_job(learned(1))
    assert coordinator.next_rollout(0).weights.version == 1


def test_a_restored_coordinator_goes_on_counting():
    first, second = started(), started()
    first.finish_rollout(RolloutReport(0, 30, [Episode(0, 2.0, 3, {"won": 1})] * 10, 0, 0.0))
    second.load_state_dict(saved := first.state_dict())
    assert second.state_dict()["seconds"] >= saved["seconds"]
    assert second.state_dict() | {"seconds": 0} == saved | {"seconds": 0}
    assert second.next_rollout(0).position[:2] == (30, 10)
    assert second.status().score.mean == 2


def test_the_queue_is_bounded_and_gives_each_chunk_once():
    coordinator, sent = started(shards=0), []
    while coordinator.next_rollout(0):
        sent.append(f"chunk {len(sent)}")
        coordinator.finish_rollout(RolloutReport(0, 50, [], 0, 0.0, chunk=sent[-1]))
    assert coordinator.next_train_job().chunks == sent == ["chunk 0", "chunk 1"]
    assert coordinator.next_train_job() is None
    assert coordinator.next_rollout(0)


def test_the_ladder_runs_over_the_actors_that_are_at_work():
    coordinator = started(actors=4, ratio=None)

    def place(actor):
        position = coordinator.next_rollout(actor).position
        return position.first_env, position.total_envs

    assert [place(0), place(3), place(1), place(3)] == [(0, 1), (1, 2), (1, 3), (2, 3)]
    coordinator.leave(0)
    assert place(3) == (1, 2)
    coordinator.scale(2)
    assert (coordinator.next_rollout(3), place(1)) == (Stop.STOP, (0, 1))


@pytest.mark.parametrize("actors", [8, 400])
def test_the_learner_publishes_no_more_often_for_more_actors(actors):
    coordinator, published = started(actors, ratio=None, warmup=1), 0
    for actor in range(actors):
        coordinator.join(actor)
    for actor in range(actors):
        coordinator.finish_rollout(report(coordinator.next_rollout(actor).steps, 50, actor))
        published += coordinator.next_train_job().publish
    assert published == 4
    assert coordinator.next_rollout(0).seconds == (1 if actors == 8 else 4)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_round_of_rollouts_gives_up_on_a_late_actor_and_drops_what_is_stale(monkeypatch, lag):
    coordinator, now = started(actors=2, rounds=Rollouts(5, max_lag=lag)), [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def deliver(actor, name, seconds=1.0):
        coordinator.finish_rollout(RolloutReport(actor, 5, [], 0, seconds, chunk=name))

    def play_on():
        while coordinator.next_rollout(1):
            deliver(1, "quick")

    def learn():
        job = coordinator.next_train_job()
        coordinator.finish_train_job(learned(0))
        return job.chunks

    assert coordinator.next_rollout(0)
    play_on()
    assert coordinator.next_train_job() is None
    now[0] = 5.0
    play_on()
    assert learn() == ["quick", "quick"]
    play_on()
    deliver(0, "late", seconds=5.0)
    # It is known to be slow now, so it plays on, but no round waits for it.
    assert coordinator.next_rollout(0)
    assert learn() == ["quick", "quick", "late"][: 2 + lag]
    play_on()
    assert learn() == ["quick", "quick"]
    metrics = {one.name: one.value for one in coordinator.status().metrics}
    assert metrics["actors/dropped_steps"] == (0 if lag else 5 / 3)


def test_with_no_actors_the_clock_counts_updates():
    coordinator, clocks, evaluated = started(actors=0, ratio=None, every=8, steps=20), [], []
    coordinator.shard_restored(ShardStatus(0, 500, 0, 1.0, 500, 0))
    while (job := coordinator.next_train_job()) is not Stop.STOP:
        clocks.append(job.progress)
        report = dataclasses.replace(learned(job.progress + job.batches), metrics={"loss": 1.0})
        coordinator.finish_train_job(report)
        if due := coordinator.next_evaluation():
            evaluated.append(due.env_steps)
            coordinator.finish_evaluation(
                EvaluationReport(due, 0, [], True, [Episode(0, 0, 1, {})])
            )
    status = coordinator.status()
    assert (clocks, evaluated) == ([0, 4, 8, 12, 16], [8, 16])
    assert (status.progress, status.env_steps, status.stop_reason) == (20, 0, "stop.steps")
    assert [one[0] for one in status.metrics if one.name == "learner/loss"] == [4, 8, 12, 16, 20]
