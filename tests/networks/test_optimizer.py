import copy

import pytest
import torch
from torch import nn

from distrl.config.settings import LearnerSettings
from distrl.networks.flat import Flat
from distrl.networks.optimizer import Optimizer


@pytest.mark.parametrize("limit", [None, 0.05])
@pytest.mark.parametrize("kind", ["adam", "rmsprop"])
def test_agrees_with_torch(kind, limit):
    ours = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 2))
    theirs = copy.deepcopy(ours)
    settings = LearnerSettings(
        optimizer=kind, max_grad_norm=limit, square_decay=0.9, optimizer_epsilon=1e-3
    )
    optimizer = Optimizer(Flat(ours), settings)
    if kind == "adam":
        reference = torch.optim.Adam(theirs.parameters(), 0.01, (0.9, 0.9), 1e-3)
    else:
        reference = torch.optim.RMSprop(theirs.parameters(), 0.01, 0.9, 1e-3)
    for images in torch.randn(10, 4, 2, 3, 3):
        optimizer.backward(ours(images).square().mean())
        optimizer.step(0.01)
        reference.zero_grad()
        theirs(images).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), limit or torch.inf)
        reference.step()
        torch.testing.assert_close(optimizer.gradient_norm, norm)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_flat_buffer_holds_buffers_and_frozen_parameters_but_does_not_train_them():
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    module[0].bias.requires_grad_(False)
    flat = Flat(module)
    flat.values.fill_(3)
    flat.trained.fill_(1)
    assert module[0].weight.unique().tolist() == [1]
    assert module[0].bias.tolist() == module[1].running_mean.tolist() == [3, 3]


@pytest.mark.parametrize(("inside", "root"), [(False, 3 + 16), (True, 5)])
def test_rmsprops_epsilon_goes_inside_the_root_if_asked(inside, root):
    flat = Flat(torch.nn.Linear(1, 1, bias=False))
    before = flat.values[0].item()
    settings = {"square_decay": 0, "optimizer_epsilon": 16, "epsilon_inside_root": inside}
    optimizer = Optimizer(flat, LearnerSettings(optimizer="rmsprop", **settings))
    optimizer.gradient[0] = 3
    optimizer.step(1.0)
    assert before - flat.values[0].item() == pytest.approx(3 / root)


@pytest.mark.parametrize("kind", ["adam", "rmsprop"])
def test_the_moments_of_a_dead_unit_never_become_subnormal(kind):
    optimizer = Optimizer(Flat(nn.Linear(1, 1)), LearnerSettings(optimizer=kind, square_decay=0.9))
    optimizer.gradient[0] = 1
    for _ in range(900):
        optimizer.step(0.1)
        optimizer.gradient[0] = 0
    state = optimizer.state_dict()
    assert (state["steps"], state["mean"].any(), state["mean_square"].any()) == (900, False, False)
