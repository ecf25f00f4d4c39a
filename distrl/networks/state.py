"""The state of modules and of their optimisers, as named arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distrl.arrays import Array, State
from distrl.errors import InputError
from distrl.networks.devices import as_tensor

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def storable(tensor: Tensor) -> Tensor:
    """In a type that NumPy has."""
    is_short = tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS
    return tensor.detach().float() if is_short else tensor.detach()


def to_arrays(tensors: Mapping[str, Any], waits: bool = True) -> dict[str, Array]:
    """Copies. If it `waits` for no GPU, they are whole once that has caught up."""
    arrays = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise InputError(f"{name} is a {type(tensor).__name__}. Only tensors can be saved.")
        order = torch.contiguous_format
        arrays[name] = (
            storable(tensor).to("cpu", None, not waits, True, memory_format=order).numpy()
        )
    return arrays


def load_arrays(module: nn.Module, arrays: Mapping[str, Array | Tensor]) -> None:
    """In place, but for a buffer that was rebound to another shape, or from integers to floats."""
    tensors = {k: v if isinstance(v, Tensor) else as_tensor(v) for k, v in arrays.items()}
    for name, old in list(module.named_buffers()):
        new = tensors.get(name, old)
        if (new.shape, new.is_floating_point()) != (old.shape, old.is_floating_point()):
            path, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(path), leaf, new.to(old.device, copy=True))
    module.load_state_dict(tensors)


def optimizer_state(optimizer: Any, module: nn.Module) -> State:
    """By the parameters' names in `module`. Rates and the like are settings, and are not saved."""
    names = {parameter: name for name, parameter in module.named_parameters()}
    return {
        names[parameter]: slots | to_arrays({k: v for k, v in slots.items() if torch.is_tensor(v)})
        for parameter, slots in optimizer.state.items()
    }


def load_optimizer_state(optimizer: Any, module: nn.Module, state: State) -> None:
    """For distrl's optimiser, and for those of `torch.optim`."""
    saved = {
        module.get_parameter(name): {
            slot: torch.tensor(one) if isinstance(one, np.ndarray) else one
            for slot, one in slots.items()
        }
        for name, slots in state.items()
    }
    if isinstance(optimizer, torch.optim.Optimizer):
        order = [one for group in optimizer.param_groups for one in group["params"]]
        numbered = {index: saved[one] for index, one in enumerate(order) if one in saved}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": numbered})
    else:
        optimizer.has_gradient = False
        for parameter, slots in optimizer.state.items():
            for slot, tensor in slots.items():
                tensor.copy_(saved[parameter][slot])
