"""The dictionary against a plain reference, and its copies against the learner's."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrl.agents.mfec import MfecPolicy, highest_return
from distrl.agents.nec import running_return
from distrl.arrays import under
from distrl.networks.dictionary import columns
from distrl.networks.dictionary.dictionary import Dictionary
from distrl.networks.dictionary.segment import Segment
from distrl.networks.dictionary.writer import DictionaryWriter, Visits
from distrl.roles.weights import LocalStore, Weights, WeightsReceiver

KEYS = np.random.default_rng(0).standard_normal((30_000, 4), np.float32)
RULES = {
    "mfec": (highest_return, max),
    "nec": (functools.partial(running_return, rate=0.1), lambda old, new: old + 0.1 * (new - old)),
}


def visits(states, returns=None):
    """State s has the hash s and the key KEYS[s]."""
    states = np.array(states, np.int64)
    return Visits(KEYS[states], states, np.array(states if returns is None else returns, float))


def filled(count, capacity=10**6, exact_entries=10**6, batch=100):
    dictionary = Dictionary(4, probes=16)
    writer = DictionaryWriter(dictionary, capacity, exact_entries)
    for first in range(0, count, batch):
        writer.write(visits(range(first, min(count, first + batch))), highest_return, False)
    return dictionary, writer


def contents(dictionary):
    return dict(zip(dictionary.hashes.rows().tolist(), dictionary.values.rows(), strict=True))


def neighbours(dictionary, queries, count):
    slots = dictionary.nearest(queries, count)
    return [set(dictionary.hashes.take(row[row >= 0]).tolist()) for row in slots]


def true_neighbours(states, queries, count):
    states = np.array(states)
    distances = ((queries[:, None] - KEYS[states]) ** 2).sum(axis=2)
    return [set(states[row[:count]].tolist()) for row in distances.argsort()]


def assert_same(one, other):
    ours, theirs = one.state_dict(), other.state_dict()
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        np.testing.assert_array_equal(array, theirs[name], err_msg=name)
    assert neighbours(one, KEYS[-20:], 5) == neighbours(other, KEYS[-20:], 5)


BATCHES = st.lists(
    st.lists(st.tuples(st.integers(0, 40), st.integers(-9, 9)), min_size=1, max_size=30),
    min_size=1,
    max_size=12,
)


@pytest.mark.parametrize("agent", RULES)
@given(BATCHES, st.integers(1, 30))
def test_writes_and_evictions_match_a_plain_dict(agent, batches, capacity):
    rule, plain_rule = RULES[agent]
    dictionary, expected = Dictionary(4, probes=16), {}
    writer = DictionaryWriter(dictionary, capacity, exact_entries=100)
    for batch in batches:
        writer.write(visits(*zip(*batch, strict=True)), rule, agent == "nec")
        for state, value in batch:
            expected[state] = plain_rule(expected.pop(state), value) if state in expected else value
        expected = dict(list(expected.items())[-capacity:])
        assert contents(dictionary) == pytest.approx(expected, abs=1e-5)
    assert neighbours(dictionary, KEYS[-5:], 3) == true_neighbours(list(expected), KEYS[-5:], 3)


@pytest.mark.parametrize(("agent", "value"), [("mfec", 999), ("nec", 990)])
def test_a_state_visited_1000_times_has_one_entry(agent, value):
    dictionary, writer = filled(0)
    for returns in np.arange(1000).reshape(10, 100):
        writer.write(visits([7] * 100, returns), RULES[agent][0], agent == "nec")
    assert contents(dictionary) == pytest.approx({7: value})


def test_a_lookup_counts_as_use():
    dictionary, writer = filled(3, capacity=3)
    writer.touch(dictionary.nearest(KEYS[:1], 1)[0])
    writer.write(visits([3]), highest_return, False)
    assert set(contents(dictionary)) == {0, 2, 3}


@pytest.mark.parametrize("refresh", [False, True])
def test_a_match_refreshes_the_key_only_if_asked(refresh):
    dictionary, writer = filled(1)
    writer.write(visits([0, 0])._replace(keys=KEYS[1:3]), highest_return, refresh)
    np.testing.assert_array_equal(dictionary.keys.rows(), KEYS[[2 if refresh else 0]])


def test_mfec_takes_a_match_or_the_mean_of_the_entries_that_there_are():
    dictionary, _ = filled(4)
    slots = np.pad(dictionary.nearest(KEYS[[3, 9]], 11), [(0, 0), (0, 2)], constant_values=-1)
    assert MfecPolicy.estimate(
        None, dictionary, KEYS[[3, 9]], np.array([3, 9]), slots
    ).tolist() == [3, 1.5]


def test_exact_search_tells_apart_keys_that_are_far_from_zero():
    dictionary, writer = filled(0)
    writer.write(visits(range(500))._replace(keys=KEYS[:500] + 5000), highest_return, False)
    assert neighbours(dictionary, KEYS[:500] + 5000, 1) == [{state} for state in range(500)]


@pytest.mark.parametrize("capacity", [10**6, 6000])
def test_the_index_finds_the_neighbours_and_never_an_evicted_entry(capacity):
    dictionary, _ = filled(20_000, capacity, exact_entries=500)
    assert 1 <= len(dictionary.segments) <= 4
    assert len(dictionary.fresh) < 1000
    everywhere = np.concatenate([dictionary.fresh, *(one.slots() for one in dictionary.segments)])
    assert sorted(everywhere) == list(range(len(dictionary)))
    found = neighbours(dictionary, KEYS[:200], 11)
    true = true_neighbours(range(20_000)[-capacity:], KEYS[:200], 11)
    assert np.mean([len(a & b) for a, b in zip(found, true, strict=True)]) >= 0.97 * 11


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(1, 90)), min_size=2, max_size=25))
def test_followers_hold_what_was_published_also_if_late_or_sent_back(batches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "SMALLEST_BLOCK", 4)
        patch.setattr(columns, "LARGEST_BLOCK", 64)
        (dictionary, writer), store = filled(0, capacity=200, exact_entries=24), LocalStore()
        steady, late, loaded, first = (Dictionary(4, probes=16) for _ in range(4))
        follower, history = WeightsReceiver(steady.receive, store), [Weights()]
        for number, (state, count) in enumerate(batches):
            writer.write(
                visits(range(state, state + count), [number] * count), RULES["nec"][0], False
            )
            dictionary.move(np.array([number % len(dictionary)]), KEYS[[1000 + number]])
            history.append(history[-1].updated(number, dictionary.publish(), store))
            if number == 0:
                first.load_state_dict(dictionary.state_dict())
            if number % 3 != 1:
                follower.follow(history[-1])
                assert_same(steady, dictionary)
        WeightsReceiver(late.receive, store).follow(history[-1])
        assert_same(late, dictionary)
        loaded.load_state_dict(late.state_dict())
        assert_same(loaded, dictionary)
        follower.follow(history[1])
        assert_same(steady, first)


def test_a_write_sends_only_the_blocks_that_it_changed():
    dictionary, writer = filled(20_000, batch=5000)
    dictionary.publish()
    assert dictionary.publish() == {}
    writer.write(visits([5], [1e6]), highest_return, False)
    assert list(dictionary.publish()) == ["values/rows/0", "values/patches/0"]
    writer.write(visits([25_000]), highest_return, False)
    assert len(dictionary.publish()["keys/19456"]) == 545


def test_a_full_dictionary_sends_and_scans_no_more_than_one_that_is_filling(monkeypatch):
    (dictionary, writer), rng = filled(8000, 10_000, batch=8000), np.random.default_rng(0)
    for slots in rng.permutation(8000).reshape(100, -1):
        writer.touch(slots)  # Evictions then fall all over the dictionary.
    scanned, rows = [], columns.Column.rows
    monkeypatch.setattr(columns.Column, "rows", lambda one: scanned.append(one.size) or rows(one))

    def cost(states):
        dictionary.publish()
        scanned.clear()
        sent = 0
        for batch in np.reshape(states, (-1, 20)):
            writer.write(visits(batch), highest_return, False)
            keys = under("keys", dictionary.publish()).values()
            sent += sum(len(one) for one in keys if np.ndim(one) == 2)
        return sent, sum(scanned)

    filling, full = cost(range(8000, 10_000)), cost(range(10_000, 12_000))
    assert full[0] <= filling[0]
    # Finding hashes takes a pass now and then, and so does finding the oldest entries.
    assert full[1] <= filling[1] + 5 * 10_000


@given(st.lists(st.lists(st.integers(0, 320), max_size=12), max_size=40))
def test_patches_give_a_follower_the_rows_that_were_written(writes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "SMALLEST_BLOCK", 4)
        patch.setattr(columns, "LARGEST_BLOCK", 64)
        written, copy = (columns.Column((), np.int64) for _ in range(2))
        for number, rows in enumerate([range(300), *writes]):
            written.put(np.array(rows, int), number)
            copy.receive(written.publish())
            taken = copy.take(np.arange(written.size)[None])[0]
            assert taken.tolist() == copy.rows().tolist() == written.rows().tolist()


def test_evictions_are_the_same_after_a_resume():
    (dictionary, writer), rng = filled(600, capacity=600), np.random.default_rng(0)
    for first in range(600, 1500, 30):
        resumed, its_writer = filled(0, capacity=600)
        resumed.load_state_dict(dictionary.state_dict())
        its_writer.load_state_dict(writer.state_dict())
        touched = rng.choice(600, 100)
        for one in (writer, its_writer):
            one.touch(touched)
            one.write(visits(range(first, first + 30)), highest_return, False)
        assert_same(resumed, dictionary)
        np.testing.assert_equal(its_writer.state_dict(), writer.state_dict())


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_a_segment_finds_each_of_its_own_keys_whatever_their_size(size):
    keys = KEYS[:2000] * np.float32(size)
    distances, slots = Segment.build(keys, np.arange(2000)).search(keys, 2, probes=100)
    assert slots[:, 0].tolist() == list(range(2000))
    true = ((keys - keys[slots[:, 1]]) ** 2).sum(axis=1)
    np.testing.assert_allclose(distances[:, 1], true, rtol=0.05)


def test_a_segment_is_searched_where_it_lies():
    segment = Segment.build(KEYS[:1000], np.arange(1000))
    keys = int(segment._index.invlists.get_codes(0))
    assert 0 <= keys - segment.data.ctypes.data < segment.data.size


@pytest.mark.parametrize("name", ["segments/0/sizes", "segments/0/slots", "values"])
def test_a_state_that_does_not_add_up_is_refused(name):
    state = filled(1000, exact_entries=300)[0].state_dict()
    with pytest.raises(ValueError, match=r"dictionary|broadcast"):
        Dictionary(4, probes=16).load_state_dict(state | {name: state[name][:-1]})
