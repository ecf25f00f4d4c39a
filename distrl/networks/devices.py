"""Choosing the device and the precision, and moving arrays there."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from distrl import machine
from distrl.arrays import Array
from distrl.errors import InputError, first_line

LARGE_UPDATE = 20_000_000
"""Multiplications in a batch's forward pass from which bf16 and a GPU pay."""


def why_missing(name: str) -> str | None:
    """Why torch does not see this GPU, as a clause. It opens no context on the card."""
    count = torch.cuda.device_count()
    if int(name.partition(":")[2] or 0) < count:
        return None
    found = f"finds {count} GPUs" if torch.version.cuda else "is a build without CUDA"
    return f"torch {torch.__version__} {found}"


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
        return f"no kernel runs on it ({first_line(error)})"
    return "it computes wrong results"


def acting_device(name: str) -> torch.device:
    if name != "cpu" and (fault := why_unusable(name)):
        raise InputError(f"actors.device is {name}, but {fault}. Set actors.device=cpu.")
    return torch.device(name)


def card(name: str) -> str:
    return torch.cuda.get_device_name(name)


def free_memory(device: torch.device, share: float = 1.0) -> float:
    """Bytes. Of a GPU, no more than this share of it."""
    if device.type == "cpu":
        return machine.free_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, share * total)


def marker(device: torch.device) -> Callable[[], None]:
    """A function that waits, on any thread, for the work that the device has been given so far."""
    if device.type == "cpu":
        return lambda: None
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event.synchronize


def repeatable(device: torch.device) -> AbstractContextManager[object]:
    """Has cuDNN take only algorithms that give the same result each time."""
    if device.type == "cpu":
        return nullcontext()
    return torch.backends.cudnn.flags(enabled=True, deterministic=True)


def random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.cuda.get_rng_state(device)


def set_random_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.cuda.set_rng_state(state, device)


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
def torch_state(threads: int, seed: int) -> Iterator[None]:
    """Sets torch's threads and seed for a block, and leaves the caller's as they were."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(before)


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
        host = (
            torch.empty(target.shape, dtype=target.dtype, pin_memory=True)
            if target.is_cuda
            else target
        )
        yield host.numpy().data.cast("B")
        if self._stream is not None:
            with torch.cuda.stream(self._stream):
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
