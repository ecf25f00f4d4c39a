import copy

import pytest
import torch
from torch import nn

from distrl.config.settings import LearnerSettings
from distrl.networks.optimizer import Optimizer


@pytest.mark.parametrize("limit", [None, 0.05])
@pytest.mark.parametrize(
    ("kind", "compiled"), [("adam", False), ("adam", True), ("rmsprop", False)]
)
def test_agrees_with_torch(kind, compiled, limit):
    ours = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 2))
    ours[0].to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    settings = LearnerSettings(
        optimizer=kind, max_grad_norm=limit, square_decay=0.9, optimizer_epsilon=1e-3
    )
    optimizer = Optimizer(ours.parameters(), settings, lr=0.01)
    if compiled:
        optimizer.compile()
    if kind == "adam":
        reference = torch.optim.Adam(theirs.parameters(), 0.01, (0.9, 0.9), 1e-3)
    else:
        reference = torch.optim.RMSprop(theirs.parameters(), 0.01, 0.9, 1e-3)
    for images in torch.randn(10, 4, 2, 3, 3):
        for half in images.chunk(2):
            optimizer.backward(ours(half).square().mean() / 2)
        optimizer.step()
        reference.zero_grad()
        theirs(images).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), limit or torch.inf)
        reference.step()
        torch.testing.assert_close(optimizer.gradient_norm, norm)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_loss_from_before_a_step_is_refused_as_torch_refuses_it():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = Optimizer(module.parameters(), LearnerSettings())
    first, second = (module(torch.ones(2)).sum() for _ in range(2))
    optimizer.minimize(first)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        optimizer.minimize(second)


@pytest.mark.parametrize(("inside", "root"), [(False, 3 + 16), (True, 5)])
def test_rmsprops_epsilon_goes_inside_the_root_if_asked(inside, root):
    weight = nn.Parameter(torch.zeros(1))
    settings = {"square_decay": 0, "optimizer_epsilon": 16, "epsilon_inside_root": inside}
    optimizer = Optimizer([weight], LearnerSettings(optimizer="rmsprop", lr=1, **settings))
    optimizer.minimize(3 * weight.sum())
    assert -weight.item() == pytest.approx(3 / root)


@pytest.mark.parametrize("kind", ["adam", "rmsprop"])
def test_the_moments_of_a_dead_unit_never_become_subnormal(kind):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = Optimizer([weight], LearnerSettings(optimizer=kind, square_decay=0.9))
    optimizer.compile()
    for step in range(900):
        optimizer.minimize(weight.sum() * (step == 0))
    (state,) = optimizer.state.values()
    assert state.pop("steps") == 900
    assert not any(state.values())
