import numpy as np
import pytest

from distrl.roles.weights import LocalStore, Weights, WeightsReceiver


class CutStore(LocalStore):
    def __init__(self):
        self.is_cut, self.waits = False, []

    def get(self, handles, seconds):
        self.waits.append(seconds)
        if self.is_cut:
            raise TimeoutError
        return handles


def test_an_actor_plays_on_its_old_weights_while_new_ones_are_slow_but_not_for_ever():
    store, held = CutStore(), {}
    follower = WeightsReceiver(held.update, store)
    first = Weights().updated(1, {"w": np.ones(1)}, store)
    second = first.updated(2, {"w": np.zeros(1)}, store)
    follower.follow(first, may_lag=True)
    store.is_cut = True
    for _ in range(5):
        follower.follow(second, may_lag=True)
    assert (follower.version, held["w"], store.waits) == (1, 1, [60, 2, 4, 8, 16, 32])
    with pytest.raises(TimeoutError):
        follower.follow(second, may_lag=True)
    store.is_cut = False
    follower.follow(second, may_lag=True)
    assert (follower.version, held["w"]) == (2, 0)
