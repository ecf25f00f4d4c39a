"""A policy as one ONNX file, from the env's own observation to its own action."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distrl.agent.acting import Greedy, carries_state
from distrl.agent.distributions import parameters
from distrl.arrays import LAST_REWARD, MASK
from distrl.config import extras
from distrl.envs.spaces.actions import Actions, ContinuousActions, DiscreteActions, FactoredActions
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Part
from distrl.errors import DistrlError, InputError
from distrl.networks.devices import as_dtype
from distrl.networks.encoders import Tensors
from distrl.policies.policy import Policy
from distrl.policies.preprocessing import preprocessing
from distrl.policies.provenance import provenance
from distrl.storage import files

OPSET = 18
_DRAWS = {
    "probabilities": "This policy samples, and `action` is only its likeliest. Draw the action, or "
    "each of its discrete elements, from `probabilities`.",
    "mean": "This policy samples, and `action` is only its likeliest. Draw each continuous element "
    "from a normal distribution with `mean` and `std`, and clip it to the env's bounds.",
}


class Whole(nn.Module):
    """`Codec.encode_stacked`, the model's choice, and the actions' `decode`, as tensors."""

    def __init__(
        self, codec: Codec, greedy: nn.Module, state: list[str], samples: bool = False
    ) -> None:
        """`state` names the inputs after the observation's, and the outputs after the action."""
        super().__init__()
        self._codec, self.greedy, self._state = codec, greedy, state
        self._samples = samples

    def forward(self, given: list[Tensor]) -> list[Tensor]:
        state = dict(zip(self._state, given[len(given) - len(self._state) :], strict=True))
        action, after = self.greedy(seen := self.observation(given), state or None)
        more = [*(after[name].clone() for name in state), *self.distribution(seen, state).values()]
        return [_decoded(self._codec.actions, action), *more]

    def distribution(self, seen: Tensors, state: Tensors) -> Tensors:
        """Of a policy that samples. Continuous elements are in the env's own units."""
        found = parameters(self.greedy.policy, seen, state) if self._samples else {}
        if "mean" in found and (actions := self._codec.actions).kind != "discrete":
            low, high = torch.tensor(actions.low), torch.tensor(actions.high)
            found["mean"] = low + (found["mean"] + 1) * (high - low) / 2
            found["std"] = found["std"] * (high - low) / 2
        return found

    def observation(self, given: list[Tensor]) -> Tensors:
        codec = self._codec
        pairs = zip(codec.parts, given, strict=False)
        encoded = {part.key: _encoded(part, values, codec.stack) for part, values in pairs}
        return encoded | ({MASK: given[len(codec.parts)]} if codec.mask_source else {})


def export_onnx(policy: Policy, file: Path, place: str = "") -> dict[str, str]:
    """Returns the type and shape of each input and output. `place` is where it was loaded from."""
    codec, greedy = policy._codec.public, Greedy(policy._model.module)
    if greedy.policy.table_sizes():
        raise InputError(
            f"{policy._agent.spec.settings.name} cannot be exported: it acts by an approximate "
            "search of its dictionaries, which ONNX cannot hold. Ship its .safetensors file, "
            "which distrl.load_policy opens without Ray."
        )
    files.require_suffix(file, (".onnx",), "an ONNX model")
    extras.require("onnxscript", "export to ONNX")
    examples, state = _examples(codec), policy._model.initial_state(2)
    with torch.no_grad():
        plain = Whole(codec, greedy, [], policy._samples)
        drawn = list(plain.distribution(seen := plain.observation(list(examples.values())), state))
        state = state if carries_state(state, greedy(seen, state)[1]) else {}
    inputs = {f"state.{name}": values for name, values in state.items()}
    outputs = ["action", *(f"next_{name}" for name in inputs), *drawn]
    taken = {*inputs, *outputs}
    examples = {f"observation.{k}" if k in taken else k: v for k, v in examples.items()} | inputs
    whole, given = (
        Whole(codec, greedy, list(state), policy._samples).eval(),
        list(examples.values()),
    )
    with files.replacing(file) as partial, torch.no_grad():
        results = dict(zip(outputs, whole(given), strict=True))
        try:
            with _quiet():
                program = torch.onnx.export(
                    whole,
                    (given,),
                    input_names=list(examples),
                    output_names=outputs,
                    dynamic_shapes=([{0: "batch"} for _ in given],),
                    opset_version=OPSET,
                    dynamo=True,
                    verbose=False,
                )
        except (torch.onnx.OnnxExporterError, DistrlError) as error:
            lines = str(error.__cause__ or error).strip().splitlines() or [""]
            cause = lines[-1 if isinstance(error.__cause__ or error, DistrlError) else 0]
            raise InputError(
                f"torch cannot export this network ({cause:.300}). Keep its forward to "
                "tensor operations that do not branch on values."
            ) from None
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # They hold tracebacks, with this machine's paths.
        preparation: dict[str, Any] = {"frame_stack": codec.stack}
        if state:
            preparation["initial_state"] = {name: one[0].tolist() for name, one in state.items()}
        preparation |= policy._env.model_dump(mode="json", include={"resize", "grayscale"})
        program.model.metadata_props["distrl"] = json.dumps(preparation | provenance(policy, place))
        program.save(partial, external_data=False)
    if (
        steps := preprocessing(policy._env, codec)
        + _state_steps(state)
        + [_DRAWS[one] for one in drawn if one in _DRAWS]
    ):
        lines = [f"{number}. {step}\n" for number, step in enumerate(steps, 1)]
        heading = f"Before an observation goes into {file.name}:\n\n"
        files.write_text(steps_file(file), heading + "".join(lines))
    else:
        steps_file(file).unlink(missing_ok=True)
    return {name: _describe(values) for name, values in (examples | results).items()}


def _state_steps(state: Tensors) -> list[str]:
    if not state:
        return []
    is_zero = not any(values.any() for values in state.values())
    start = "zeros" if is_zero else "the `initial_state` of the model's metadata `distrl`"
    steps = [
        f"At an episode's start, give each `state.*` input {start}. After that, give it the "
        "`next_state.*` output of the step before."
    ]
    reward = f"Then replace `state.{LAST_REWARD}` by the reward of the step before."
    return steps + [reward] * (LAST_REWARD in state)


def steps_file(model: Path) -> Path:
    """It says what the caller must do to an observation, if anything."""
    return model.with_suffix(".preprocessing.txt")


def _examples(codec: Codec) -> Tensors:
    """A batch of two: an example of one would fix the size."""
    leading, examples = (2, codec.stack) if codec.stack > 1 else (2,), {}
    for part in codec.parts:
        values = np.zeros((*leading, *part.env_shape), part.env_dtype)
        if part.kind == "category":
            values += np.reshape(part.starts, part.env_shape)
        examples[part.key] = torch.from_numpy(values)
    if codec.mask_source:
        examples[MASK] = torch.ones(2, codec.actions.mask_size, dtype=torch.bool)
    return examples


def _encoded(part: Part, values: Tensor, stack: int) -> Tensor:
    if part.kind == "category":
        return values.reshape(-1, stack, *part.shape) - torch.tensor(part.starts)
    # Runtimes lack many operations on small integers, so this comes first.
    frames = values.float().reshape(-1, stack, *part.env_shape)
    if part.channels == "last":
        return frames.movedim(-1, 2)
    return frames.reshape(-1, stack, *part.shape)


def _decoded(actions: Actions, chosen: Tensor) -> Tensor:
    if isinstance(actions, DiscreteActions):
        return torch.from_numpy(actions.decode(np.arange(actions.size)))[chosen]
    if isinstance(actions, FactoredActions):
        count, rest = (
            len(actions.sizes),
            ContinuousActions((len(actions.low),), "f4", actions.low, actions.high),
        )
        row = chosen[:, :count].long() + torch.tensor(actions.starts, dtype=torch.int64)
        if actions.low:
            row = torch.cat([row.float(), _decoded(rest, chosen[:, count:])], dim=1)
        row = row[:, list(actions.columns)].reshape(-1, *actions.shape)
        return row if actions.low else row.to(as_dtype(actions.dtype))
    low, high = torch.tensor(actions.low), torch.tensor(actions.high)
    scaled = (low + (chosen + 1) * (high - low) / 2).maximum(low).minimum(high)
    dtype = as_dtype(actions.dtype)
    rounded = scaled if dtype.is_floating_point else scaled.round()
    return rounded.to(dtype).reshape(-1, *actions.shape)


def _describe(values: Tensor) -> str:
    shape = ", ".join(["batch", *map(str, values.shape[1:])])
    return f"{str(values.dtype).removeprefix('torch.')} [{shape}]"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of much that does not concern this model."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
