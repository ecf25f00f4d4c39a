"""A policy as one ONNX file, from the env's own observation to its own action."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from distrl.arrays import MASK
from distrl.config import extras
from distrl.envs.actions import Actions, Bounds, Choices, Factors
from distrl.envs.codec import Codec, Part
from distrl.errors import DistrlError, InputError
from distrl.networks.devices import as_dtype
from distrl.networks.encoders import Tensors
from distrl.policies.episode import preprocessing
from distrl.policies.policy import Policy
from distrl.storage import files

OPSET = 18


class Whole(nn.Module):
    """`Codec.encode_stacked`, the model's choice, and the actions' `decode`, as tensors."""

    def __init__(self, codec: Codec, greedy: nn.Module) -> None:
        super().__init__()
        self._codec, self.greedy = codec, greedy

    def forward(self, given: list[Tensor]) -> Tensor:
        codec = self._codec
        observation: Tensors = {
            part.key: _encoded(part, values, codec.stack)
            for part, values in zip(codec.parts, given, strict=False)
        }
        if codec.mask_source:
            observation[MASK] = given[-1]
        return _decoded(codec.actions, self.greedy(observation))


def export_onnx(policy: Policy, file: Path) -> dict[str, str]:
    """Returns the type and shape of each input and of the output."""
    codec, greedy = policy._codec, policy._model.exportable()
    files.require_suffix(file, (".onnx",), "an ONNX model")
    extras.require("onnxscript", "onnx", "export to ONNX")
    examples = _examples(codec)
    if "action" in examples:
        examples = {f"observation.{k}" if k == "action" else k: v for k, v in examples.items()}
    whole, given = Whole(codec, greedy).eval(), list(examples.values())
    with files.replacing(file) as partial, torch.no_grad():
        action = whole(given)
        try:
            with _quiet():
                program = torch.onnx.export(
                    whole,
                    (given,),
                    input_names=list(examples),
                    output_names=["action"],
                    dynamic_shapes=([{0: "batch"} for _ in given],),
                    opset_version=OPSET,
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
        preparation = {"frame_stack": codec.stack}
        preparation |= policy._env.model_dump(mode="json", include={"resize", "grayscale"})
        program.model.metadata_props["distrl"] = json.dumps(preparation)
        program.save(partial, external_data=False)
    if steps := preprocessing(policy._env, codec):
        lines = [f"{number}. {step}\n" for number, step in enumerate(steps, 1)]
        heading = f"Before an observation goes into {file.name}:\n\n"
        files.write_text(steps_file(file), heading + "".join(lines))
    else:
        steps_file(file).unlink(missing_ok=True)
    return {name: _describe(values) for name, values in (examples | {"action": action}).items()}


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
    if isinstance(actions, Choices):
        return torch.from_numpy(actions.decode(np.arange(actions.size)))[chosen]
    if isinstance(actions, Factors):
        count, rest = (
            len(actions.sizes),
            Bounds((len(actions.low),), "f4", actions.low, actions.high),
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
