"""Choosing the device and the precision, and moving arrays there."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from distrl import machine
from distrl.arrays import Array
from distrl.errors import InputError, first_line
from distrl.networks import drivers

CPU = torch.device("cpu")
LARGE_UPDATE = 20_000_000
"""Multiplications in a batch's forward pass from which bf16 and a GPU pay."""


def why_missing(name: str) -> str | None:
    """Why torch does not see this GPU, as a clause. It opens no context on the card."""
    count = torch.cuda.device_count()
    if int(name.partition(":")[2] or 0) < count:
        return None
    found = f"finds {count} GPUs" if torch.version.cuda else "is a build without CUDA"
    return drivers.mismatch() or f"torch {torch.__version__} {found}"


def why_unusable(name: str) -> str | None:
    """Why kernels do not run on this GPU, as a clause.

    torch also counts a card whose driver is too old, or for which it has no code.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(1, 1, 2, 2, device=name)
            if torch.conv2d(ones @ ones, ones).item() == 8:
                return None
    except Exception as error:  # Which kind depends on the build and on the fault.
        return drivers.mismatch() or f"no kernel runs on it ({first_line(error)})"
    return "it computes wrong results"


def acting_device(name: str) -> torch.device:
    if name != "cpu" and (fault := why_unusable(name)):
        raise InputError(f"actors.device is {name}, but {fault}. Set actors.device=cpu.")
    return torch.device(name)


def card(name: str) -> str:
    return torch.cuda.get_device_name(name)


def total_memory(name: str) -> int | None:
    """A GPU's bytes, if CUDA starts."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return int(torch.cuda.get_device_properties(name).total_memory)
    except (AssertionError, RuntimeError):
        return None


def free_memory(device: torch.device, share: float = 1.0) -> float:
    """Bytes. Of a GPU, no more than this share of it."""
    if device.type != "cuda":
        return machine.free_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, share * total)


def marker(device: torch.device) -> Callable[[], None]:
    """A function that waits, on any thread, for the work that the device has been given so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event.synchronize


@contextmanager
def arithmetic(device: torch.device, precision: str) -> Iterator[None]:
    """How a GPU computes in a block.

    Matrix products and convolutions of float32 use TF32, unless the precision is `fp32`. cuDNN
    takes only algorithms that give the same result each time.
    """
    if device.type != "cuda":
        yield
        return
    products, tf32 = torch.backends.cuda.matmul, precision != "fp32"
    before, products.allow_tf32 = products.allow_tf32, tf32
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=tf32):
            yield
    finally:
        products.allow_tf32 = before


def generator(device: torch.device) -> torch.Generator:
    """The one from which torch draws on this device."""
    if device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    torch.cuda.init()
    return torch.cuda.default_generators[index]


def seed(number: int, device: torch.device) -> None:
    """Seeds the CPU and this device. `torch.manual_seed` would seed every GPU."""
    for one in (CPU, device):
        generator(one).manual_seed(number)


def move(module: nn.Module, device: torch.device) -> None:
    """Also moves the tensors that are neither parameters nor buffers, in lists and dicts too."""

    def moved(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor, tensor if tensor.requires_grad else tensor.to(device)
        return copies[id(tensor)][1]

    buffers = dict(module.named_buffers(remove_duplicate=False))
    # Moving a recurrent layer, even to where it is, would take it out of its optimiser.
    if any(one.device.type != device.type for one in (*module.parameters(), *buffers.values())):
        module.to(device)
    copies = {id(old): (old, module.get_buffer(name)) for name, old in buffers.items()}
    for owner in module.modules():
        for name, value in vars(owner).items():
            tensors = [one for one in tree_leaves(value) if isinstance(one, Tensor)]
            if any(one.device.type != device.type for one in tensors):
                vars(owner)[name] = tree_map_only(Tensor, moved, value)


def has_bf16(device: torch.device) -> bool:
    """Whether this hardware computes in bf16. Emulation is ten times slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def wants_bf16(precision: str, device: torch.device, multiplications: int) -> bool:
    """Decided by a rule and not by timing, so that a seed gives the same run every time."""
    if precision == "auto":
        return multiplications >= LARGE_UPDATE and has_bf16(device)
    return precision == "bf16"


@contextmanager
def torch_state(threads: int, seed: int, gpu: str | None = None) -> Iterator[None]:
    """Sets torch's threads and the CPU's seed for a block.

    The caller's are put back after it, and so is the random state of the `gpu` that it may use.
    """
    used = [CPU, torch.device(gpu)] if gpu and not why_unusable(gpu) else [CPU]
    before, states = torch.get_num_threads(), [generator(one).get_state() for one in used]
    torch.set_num_threads(threads)
    try:
        torch.default_generator.manual_seed(seed)
        yield
    finally:
        torch.set_num_threads(before)
        for device, state in zip(used, states, strict=True):
            generator(device).set_state(state)


def as_tensor(array: Array) -> Tensor:
    """Shares the array's memory, also where that is read-only, as Ray's is. Never write to it."""
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)


def as_tensors(arrays: dict[str, Array], device: torch.device) -> dict[str, Tensor]:
    return {key: as_tensor(array).to(device) for key, array in arrays.items()}


def as_dtype(name: str) -> torch.dtype:
    return torch.from_numpy(np.empty(0, name)).dtype


class Gather(NamedTuple):
    """Frames that are not yet picked out of a table on the device. All at once would fill it."""

    table: Tensor
    """[rows, bytes]. As bytes, since a GPU cannot gather every type."""
    places: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype

    def take(self, some: int | slice | Tensor) -> Tensor:
        places = self.places[some]
        frames = self.table.index_select(0, places.reshape(-1))
        return frames.view(self.dtype).view(*places.shape, *self.shape)


class Transfer:
    """Copies arrays to the device in their own types, so that images cross as uint8.

    On a GPU the copy goes through pinned memory on a stream of its own. The loader's thread calls
    these methods and waits for them, while the updates go on in the main stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        """An empty array that can be sent with no further copy on the host."""
        if self._stream is None:
            return np.empty(shape, dtype)
        return torch.empty(shape, dtype=as_dtype(dtype), pin_memory=True).numpy()

    @contextmanager
    def writing(self, target: Tensor) -> Iterator[memoryview]:
        """Gives the bytes to fill `target` with. No update that is under way may use it."""
        host = target
        if not target.is_cpu:
            host = torch.empty(target.shape, dtype=target.dtype, pin_memory=target.is_cuda)
        yield host.numpy().data.cast("B")
        if host is not target:
            with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                target.copy_(host)

    def send(self, *groups: dict[str, Array]) -> list[dict[str, Tensor]]:
        sent = [{name: self._copy(array) for name, array in group.items()} for group in groups]
        if self._stream is not None:
            self._stream.synchronize()
        return sent

    def _copy(self, array: Array) -> Tensor:
        if self._stream is None:
            return as_tensor(array).to(self._device)
        with torch.cuda.stream(self._stream):
            tensor = as_tensor(array).pin_memory().to(self._device, non_blocking=True)
        # Its memory must not be reused until the main stream has finished with it.
        tensor.record_stream(torch.cuda.default_stream(self._device))
        return tensor
