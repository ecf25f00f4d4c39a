import subprocess
import sys

import numpy as np
import pytest
import torch

from distrl.agent import Batch
from distrl.agents import Dqn
from distrl.envs.spaces.actions import DiscreteActions
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Part
from distrl.networks import devices
from tests.agents.making import builder_of, trained_by
from tests.support import ROOT

PARTS = (
    Part(("eye",), "image", (40, 40), "uint8", scale=1 / 255),
    Part(("speed",), "vector", (3,), "float32"),
    Part(("gear",), "category", (), "uint8", (0,), (4,)),
)
CODEC = Codec(PARTS, DiscreteActions((), "int64", (0,), (3,)), stack=2, mask_source="info")


def update_on(device, precision="fp32"):
    builder = builder_of(Dqn, CODEC, learner={"batch_size": 4})
    model, trainer = trained_by(builder, device=device, precision=precision)
    rng = np.random.default_rng(0)
    observation = {
        part.key: rng.integers(4, size=(4, 2, *part.shape)).astype(part.dtype) for part in PARTS
    }
    observation["action_mask"] = np.ones((4, 3), bool)
    fields = {name: np.ones(4, np.float32) for name in ("reward", "discount", "importance")}
    sent, others = devices.Transfer(torch.device(device)).send(
        observation, fields | {"action": np.zeros(4, int)}
    )
    assert sent["eye"].dtype == torch.uint8
    trainer.observe(sent)
    return model, [trainer.update(Batch(sent, sent, **others), 0) for _ in range(2)][-1]


def test_bf16_is_close_to_fp32_and_keeps_fp32_weights():
    (_, exact), (model, rough) = update_on("cpu"), update_on("cpu", "bf16")
    assert next(model.module.parameters()).dtype == rough.dtype == torch.float32
    assert not torch.equal(rough, exact)
    torch.testing.assert_close(rough, exact, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("hardware", "work", "expected"),
    [(True, 10**9, True), (True, 10**5, False), (False, 10**9, False)],
)
def test_auto_takes_bf16_only_where_it_pays(monkeypatch, hardware, work, expected):
    monkeypatch.setattr(devices, "has_bf16", lambda device: hardware)
    assert devices.wants_bf16("auto", torch.device("cpu"), work) == expected
    assert not devices.wants_bf16("fp32", torch.device("cpu"), work)


def learner_script(*arguments):
    script = str(ROOT / "scripts/bench/learner.py")
    code = (
        "import runpy, sys; sys.modules.update(ray=None, gymnasium=None);"
        f"sys.argv = {[script, *arguments, '--seconds', '0.1']};"
        f"runpy.run_path({script!r}, run_name='__main__')"
    )
    return subprocess.check_output(
        [sys.executable, "-c", code], text=True, timeout=200
    ).splitlines()


def test_the_learners_benchmark_needs_neither_ray_nor_gymnasium():
    assert float(learner_script("bench-cnn", "learner.batch_size=2")[-1]) > 0


@pytest.mark.parametrize(("precision", "tf32"), [("auto", True), ("bf16", True), ("fp32", False)])
def test_products_and_convolutions_follow_one_rule_for_tf32(precision, tf32):
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    before = flags()
    with devices.arithmetic(torch.device("cuda"), precision):
        assert flags() == (tf32, tf32)
    assert flags() == before
