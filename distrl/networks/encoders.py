"""From an observation to one vector of features."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distrl import machine
from distrl.arrays import Shape
from distrl.config import usercode
from distrl.config.settings import NetworkSettings
from distrl.envs.spaces.codec import Codec
from distrl.errors import InputError
from distrl.networks.impala import impala
from distrl.networks.inputs import SMALLEST_PICTURE, Image, Input, input_for
from distrl.networks.precision import MixedPrecision

Tensors = dict[str, Tensor]
Convolutions = list[tuple[int, int, int]]

NATURE: Convolutions = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]


class Encoder(MixedPrecision):
    """Prepares each part, passes images through convolutions, and joins the results."""

    def __init__(self, codec: Codec, settings: NetworkSettings) -> None:
        super().__init__()
        self.parts = [input_for(part, codec.stack, settings.normalize) for part in codec.parts]
        self.inputs = nn.ModuleList(self.parts)
        has_image = any(isinstance(one, Image) for one in self.parts)
        if not has_image and (
            settings.convolutions or settings.encoder in ("nature", "grid", "impala")
        ):
            raise InputError(
                "network.encoder and network.convolutions ask for convolutions, and the "
                "observation has no image. Remove them, or set env.image_layout."
            )
        self.body = (Own if settings.has_own_encoder else Towers)(self.parts, settings)
        self.width: int = self.body.width
        self.description: str = self.body.description
        self.multiplications: int = self.body.multiplications
        """In the convolutions, for one observation."""

    def forward(self, observation: Tensors) -> Tensor:
        parts = [one(observation[one.key]) for one in self.parts]
        with self.autocast(parts[0]):
            features: Tensor = self.body(parts)
        return features.float() if self.bf16 else features

    @torch.no_grad()
    def observe(self, observation: Mapping[str, Tensor]) -> None:
        """Updates the running normalisation. It reads only the parts that have one."""
        for one in self.parts:
            if one.observes:
                one.observe(observation[one.key])

    def convolutions(self) -> list[nn.Conv2d]:
        return [one for one in self.body.modules() if isinstance(one, nn.Conv2d)]


class Privileged(nn.Module):
    """Appends the privileged parts, if there are any, to a policy's features for its critics."""

    def __init__(self, codec: Codec, settings: NetworkSettings, width: int) -> None:
        super().__init__()
        own, plain = codec.privileged, NetworkSettings(normalize=settings.normalize)
        self.encoder = Encoder(own, plain) if own.parts else None
        self.width = width + (self.encoder.width if self.encoder else 0)

    def forward(self, features: Tensor, observation: Tensors) -> Tensor:
        if self.encoder is None:
            return features
        return torch.cat([features, self.encoder(observation)], dim=1)


class Towers(nn.Module):
    def __init__(self, inputs: list[Input], settings: NetworkSettings) -> None:
        super().__init__()
        self._towers: dict[int, nn.Module] = {}
        self.width, self.multiplications, described = 0, 0, []
        for index, one in enumerate(inputs):
            shape = one.shape
            if isinstance(one, Image) and settings.encoder == "impala":
                self._towers[index], shape, multiplications = impala(shape)
                self.multiplications += multiplications
                described.append("impala")
            elif isinstance(one, Image):
                layers = _choose(shape, settings)
                self._towers[index], shape, multiplications = _tower(shape, layers)
                self.multiplications += multiplications
                described += [f"conv {c} k{kernel} s{stride}" for c, kernel, stride in layers]
            self.width += math.prod(shape)
        self.is_chain = settings.encoder != "impala"
        self.towers = nn.ModuleList(self._towers.values())
        self.description = ", ".join(described)

    def forward(self, parts: list[Tensor]) -> Tensor:
        for index, tower in self._towers.items():
            # Channels are last in memory, so flattening in that order copies nothing.
            parts[index] = tower(parts[index]).permute(0, 2, 3, 1).flatten(1)
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class Own(nn.Module):
    """The user's module. It is built from a space that describes the tensors it will be given."""

    def __init__(self, inputs: list[Input], settings: NetworkSettings) -> None:
        super().__init__()
        self.description, self.multiplications = settings.encoder, 0
        self._keys, self._arguments = [one.key for one in inputs], (inputs, settings)
        kind = usercode.load_callable(settings.encoder, "network.encoder")
        with usercode.running(f"making {settings.encoder} from its observation space"):
            self.module = kind(self._space(inputs), **settings.encoder_kwargs)
        if not isinstance(self.module, nn.Module):
            raise InputError(f"network.encoder: {settings.encoder} must be a torch.nn.Module.")
        with torch.no_grad(), contextlib.ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
                    hooks.enter_context(layer.register_forward_hook(self._count))
            features = self.forward([torch.zeros(2, *one.shape) for one in inputs])
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            got = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise InputError(
                f"network.encoder: for a batch of 2, {settings.encoder} returned {got}. "
                "Return one tensor of shape [batch, features]."
            )
        self.width = features.shape[1]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Own":
        """It is made anew, since the user's module may hold what cannot be copied."""
        twin = Own(*self._arguments)
        twin.load_state_dict(self.state_dict())
        return twin

    def forward(self, parts: list[Tensor]) -> Tensor:
        # Dropout and batch statistics belong to the pass that is trained, and to no other.
        if self.module.training != (is_trained := self.training and torch.is_grad_enabled()):
            self.module.train(is_trained)
        with usercode.running("the encoder's forward"):
            features: Tensor = self.module(self._as_given([part.contiguous() for part in parts]))
        return features

    def _count(self, convolution: Any, _: object, output: Tensor) -> None:
        self.multiplications += output.numel() // 2 * convolution.weight[0].numel()

    def _as_given(self, parts: list[Any]) -> Any:
        is_whole = self._keys == ["observation"]
        return parts[0] if is_whole else dict(zip(self._keys, parts, strict=True))

    def _space(self, inputs: list[Input]) -> Any:
        from gymnasium import spaces

        boxes = self._as_given([spaces.Box(-np.inf, np.inf, one.shape) for one in inputs])
        return spaces.Dict(boxes) if isinstance(boxes, dict) else boxes


def require_memory(parameters: int, setting: str) -> None:
    """Before they are made, since that could take the whole machine down."""
    if parameters > 10**6 and 8 * parameters > (free := machine.free_memory()):
        raise InputError(
            f"{setting} gives the network {parameters:,} parameters, and the free memory has room "
            f"for {free // 8:,}. Make it smaller."
        )


def _choose(shape: Shape, settings: NetworkSettings) -> Convolutions:
    side = min(shape[1:])
    if settings.convolutions is not None:
        return settings.convolutions
    if settings.encoder == "nature" or (settings.encoder == "auto" and side >= SMALLEST_PICTURE):
        return NATURE
    if settings.encoder == "flat" or side < 3:
        return []
    return [(16, 3, 1)] if side < 16 else [(16, 3, 1), (32, 3, 2), (32, 3, 2)]


def _tower(shape: Shape, layers: Convolutions) -> tuple[nn.Module, Shape, int]:
    """The layers, the shape that they give, and the multiplications that they take."""
    tower, multiplications = nn.Sequential(), 0
    for channels, kernel, stride in layers:
        if min(shape[1:]) < kernel:
            raise InputError(
                f"the image has shrunk to {shape[1]}×{shape[2]} before a convolution of {kernel}×"
                f"{kernel}. Set network.encoder=auto, fewer network.convolutions, or env.resize."
            )
        require_memory(shape[0] * channels * kernel**2, "network.convolutions")
        tower.extend([nn.Conv2d(shape[0], channels, kernel, stride), nn.ReLU(inplace=True)])
        patch = shape[0] * kernel**2
        shape = (channels, *((side - kernel) // stride + 1 for side in shape[1:]))
        multiplications += patch * math.prod(shape)
    tower.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return tower, shape, multiplications
