"""Choosing the device and the precision, and moving arrays there."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from distrl.arrays import Array
from distrl.errors import InputError

LARGE_UPDATE = 20_000_000
"""Multiplications in a batch's forward pass from which bf16 and more threads pay on a CPU."""


def choose_device(name: str) -> str:
    count = torch.cuda.device_count()
    if name == "auto":
        return "cuda" if count else "cpu"
    if name != "cpu" and int(name.partition(":")[2] or 0) >= count:
        found = f"finds {count} GPUs" if torch.version.cuda else "is a build without CUDA"
        raise InputError(
            f"learner.device is {name}, and torch {torch.__version__} {found}. "
            "Set learner.device=auto, or install a CUDA build on a machine with a GPU."
        )
    return name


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


class Transfer:
    """Copies arrays to the device in their own types, so that images cross as uint8.

    On a GPU the copy goes through pinned memory on a stream of its own. `send` is called from the
    prefetching thread, and so overlaps the updates on the main stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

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
