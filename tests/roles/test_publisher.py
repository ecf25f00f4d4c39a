import threading

import numpy as np
import pytest
import torch

from distrl.errors import RunError
from distrl.roles.learner.publisher import Publisher
from distrl.roles.weights import LocalStore
from distrl.runtime.plan import make_plan
from tests import tiny
from tests.support import QUICK, run_inline


def joined(weights):
    return np.concatenate([one.ravel() for one in weights.arrays["weights"][1].values()])


def fill(model, value):
    for tensor in model.module.state_dict().values():
        tensor.fill_(value)


def watch_versions(seen):
    def watch(system):
        published = system.coordinator.published

        def watched(weights):
            seen[weights.version] = joined(weights)
            published(weights)

        system.coordinator.published = system.learner._publisher._announce = watched

    return watch


@pytest.mark.parametrize("period", [3, 50])
def test_weights_go_out_at_their_own_rate_whatever_a_call_brings(tmp_path, period):
    settings, seen = {"learner.publish_every_updates": period, "learner.batches_per_call": 8}, {}
    system = run_inline(tmp_path, settings, tiny.Noise, before=watch_versions(seen))
    updates = system.learner.updates
    assert updates > 300
    assert list(seen) == [*range(0, updates, period), updates]
    assert len({weights.tobytes() for weights in seen.values()}) == len(seen)


def test_weights_that_are_not_finite_stay_with_the_learner_even_within_a_call(tmp_path):
    settings, seen = {"learner.lr": 1e30, "network.layer_norm": False}, {}
    with pytest.raises(RunError, match="no longer finite"):
        run_inline(
            tmp_path,
            settings | {"learner.publish_every_updates": 1},
            tiny.Noise,
            before=watch_versions(seen),
        )
    assert all(np.isfinite(weights).all() for weights in seen.values())


def test_in_the_background_it_sends_the_weights_as_they_were_when_it_was_called(device):
    class SlowStore(LocalStore):
        def put(self, value):
            assert may_put.wait(60)
            return value

    may_put, announced, device = threading.Event(), [], torch.device(device)
    model = make_plan("dqn", QUICK, tiny.Noise).agent.model(device)
    publisher = Publisher(model, device, SlowStore(), announced.append, has_thread=True)
    fill(model, 1)
    publisher.publish(5, is_reported=True)
    fill(model, 2)
    assert (publisher.latest.version, announced) == (0, [])
    may_put.set()
    publisher.wait()
    assert announced == [publisher.latest]
    assert (publisher.latest.version, set(joined(publisher.latest))) == (5, {1})
