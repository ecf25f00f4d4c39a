import dataclasses

import numpy as np
import pytest

from distrl.replay.chunk import NO_ACTOR, ReturnRule
from distrl.replay.items import Items
from distrl.replay.sampler import ShardedSampler
from distrl.replay.samples import PriorityUpdate
from distrl.replay.shard import Shard, ShardSpec
from tests.support import chunk_of


def make_shard(capacity=100, alpha=1.0, index=0, rule=None, **others):
    return Shard(ShardSpec(index, capacity, alpha, Items(rule or ReturnRule(0.9)), **others))


def fill(shard, values, priorities=None, sequence=0):
    priorities = np.ones(len(values)) if priorities is None else np.array(priorities)
    return shard.insert(chunk_of(values, sequence=sequence), priorities)


def draw(shards, batches, size, beta=1.0, masses=None):
    sampler = ShardedSampler(size, np.random.default_rng(0))
    counts, shares = sampler.split(batches, masses or [shard.status().mass for shard in shards])
    return sampler.mix(list(map(Shard.sample, shards, counts)), shares, beta)


def frequencies_and_weights(batches):
    values, weights = batches.fields["reward"].ravel(), batches.fields["importance"].ravel()
    names = np.unique(values)
    return [np.mean(values == v) for v in names], [np.median(weights[values == v]) for v in names]


@pytest.mark.parametrize(("count", "kept"), [(3, 30), (8, 50)])
def test_demonstrations_stay_in_up_to_half_of_the_shard(count, kept):
    shard = make_shard()
    for sequence in range(count):
        shard.insert(chunk_of([7] * 10, NO_ACTOR, sequence), np.ones(10))
    for sequence in range(50):
        fill(shard, [8] * 10, sequence=sequence)
    frequencies, _ = frequencies_and_weights(draw([shard], 20, 1000))
    assert frequencies[0] == pytest.approx(kept / 100, abs=0.015)


def test_priorities_1_and_4_at_alpha_one_half():
    fill(shard := make_shard(alpha=0.5), [1, 2], [1, 4])
    frequencies, weights = frequencies_and_weights(draw([shard], 100, 1000, beta=0.5))
    assert frequencies == pytest.approx([1 / 3, 2 / 3], abs=0.005)
    assert weights == pytest.approx([1, 2**-0.5])


def test_alpha_zero_is_uniform():
    fill(shard := make_shard(alpha=0.0), [1, 2], [1, 400])
    frequencies, weights = frequencies_and_weights(draw([shard], 100, 1000))
    assert frequencies == pytest.approx([0.5, 0.5], abs=0.005)
    assert weights == [1, 1]


def test_shards_whose_totals_differ_100_fold_act_as_one_replay():
    shards = [make_shard(index=0), make_shard(index=1), make_shard(index=2)]
    fill(shards[0], [1, 2], [1, 3])
    fill(shards[2], [3, 4], [100, 300])
    frequencies, weights = frequencies_and_weights(draw(shards, 100, 10_000))
    assert frequencies == pytest.approx(np.array([1, 3, 100, 300]) / 404, rel=0.05)
    assert weights == pytest.approx([1, 1 / 3, 1 / 100, 1 / 300])


def test_weights_use_the_real_probability_when_the_masses_are_stale():
    shards = [make_shard(index=0), make_shard(index=1)]
    fill(shards[0], [1], [1])
    fill(shards[1], [2], [9])
    frequencies, weights = frequencies_and_weights(draw(shards, 100, 1000, masses=[3, 1]))
    assert frequencies == pytest.approx([0.75, 0.25], abs=0.005)
    assert weights == pytest.approx([1 / 3, 1])


@pytest.mark.parametrize("used", [4, 2])
def test_new_priorities_find_their_own_transitions_in_every_shard(used):
    shards = [make_shard(index=index) for index in range(3)]
    for shard in shards:
        fill(shard, np.arange(2, 32) + 100 * shard.spec.index)
    batches = draw(shards, 4, 8)
    values = batches.observation["x"][:used, :, 0, 0]
    for update in batches.updates(values):
        shards[update.keys.shard].update(update)
    for shard in shards:
        own = np.arange(2, 32) + 100 * shard.spec.index
        assert np.array_equal(
            shard.unsaved(0, True).all_masses, np.where(np.isin(own, values), own, 1)
        )


def test_an_update_for_an_overwritten_slot_is_dropped_and_counted():
    fill(shard := make_shard(capacity=4), [1, 2, 3, 4])
    sample = shard.sample(100)
    fill(shard, [5, 6], sequence=1)
    shard.update(PriorityUpdate(sample.keys, np.full(100, 7.0)))
    assert shard.unsaved(0, True).all_masses.tolist() == [7, 7, 1, 1]
    assert shard.status().dropped_updates == np.sum(sample.fields["reward"] <= 2)


def test_an_update_from_before_a_restart_is_dropped_and_counted():
    fill(old := make_shard(), [1, 2])
    fill(new := make_shard(restart=1), [3, 4])
    new.update(PriorityUpdate(old.sample(10).keys, np.full(10, 7.0)))
    assert (new.status().mass, new.status().dropped_updates) == (2, 10)


def test_a_retried_insert_counts_once():
    fill(shard := make_shard(), [1, 2])
    assert fill(shard, [1, 2]).size == 2
    assert shard.insert(chunk_of([3], actor=1), np.ones(1)).size == 3


@pytest.mark.parametrize(("capacity", "length"), [(1, 5), (3, 1), (50, 7), (3000, 1)])
def test_it_holds_exactly_the_newest_in_flat_memory(capacity, length):
    shard, sizes = make_shard(capacity), []
    total = 4 * (capacity + 1100) // length
    for sequence in range(total):
        sizes.append(fill(shard, np.arange(length) + sequence * length, sequence=sequence).nbytes)
    sample = shard.sample(30 * capacity)
    assert set(sample.fields["reward"]) == set(range(total * length - capacity, total * length))
    assert np.array_equal(sample.frames["x"][0, :, 0, 0], sample.fields["reward"])
    assert sizes[-1] == sizes[total // 2]


def test_clipping_scaling_and_life_loss_change_returns_but_not_the_stored_steps():
    chunk = dataclasses.replace(chunk_of([5, -3, 0.5]), life_lost=np.array([0, 1, 0, 0], bool))
    rule = ReturnRule(0.5, 3, reward_scale=2, reward_clip=1, terminal_on_life_loss=True)
    assert rule.windows(chunk).reward.tolist() == [1, -2, 1]
    assert ReturnRule(0.5, 3).windows(chunk).reward.tolist() == [3.625, -2.75, 0.5]
    shard = make_shard(rule=rule)
    shard.insert(chunk, np.ones(3))
    assert shard.unsaved(0, False).chunks[0].reward.tolist() == [5, -3, 0.5, 0]


def test_a_restored_shard_draws_what_the_first_would():
    shard = make_shard(capacity=10)
    for sequence in range(5):
        fill(shard, np.arange(4) + 4 * sequence, np.arange(1, 5), sequence)
    restored = make_shard(capacity=10)
    saved = shard.unsaved(0, False)
    restored.begin_at(saved.end - len(saved.masses), 0)
    restored.restore(list(zip(saved.chunks, saved.masses.reshape(-1, 4), strict=True)))
    first, second = shard.sample(50), restored.sample(50)
    assert np.array_equal(first.keys.serial, second.keys.serial)
    assert np.array_equal(first.frames["x"], second.frames["x"])
    assert np.array_equal(first.probability, second.probability)
