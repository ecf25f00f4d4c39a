"""Recording a piece of work on a device once, and replaying it with one call.

A graph freezes whatever Python decided while it was captured: a number held as a float, a branch,
the address of a tensor. A replay overwrites the results of the one before.
"""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

import torch

T = TypeVar("T")

WARMUP_CALLS = 2
"""Libraries make their handles and workspaces in the first, which a capture does not allow."""


@contextlib.contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """By default `torch.distributions` reads its arguments' values, which no graph can hold."""
    kind = torch.distributions.Distribution
    before, kind._validate_args = kind._validate_args, False
    try:
        yield
    finally:
        kind._validate_args = before


class Graph(Protocol):
    def capture(self, work: Callable[[], T]) -> T:
        """Returns the results that each replay writes. It may run `work` any number of times."""

    def replay(self) -> None: ...


class CudaGraph:
    """No other thread may copy to the device while it captures."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._graph = device, torch.cuda.CUDAGraph()

    def capture(self, work: Callable[[], T]) -> T:
        main, side = torch.cuda.current_stream(self._device), torch.cuda.Stream(self._device)
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                with _refusing_waits():
                    for _ in range(WARMUP_CALLS):
                        work()
                with _without_collection():
                    torch.cuda.synchronize(self._device)
                    torch.cuda.empty_cache()
                    return self._record(work)
        finally:
            main.wait_stream(side)

    def replay(self) -> None:
        self._graph.replay()

    def _record(self, work: Callable[[], T]) -> T:
        # The publisher's thread may wait for an event meanwhile.
        self._graph.capture_begin(capture_error_mode="thread_local")
        try:
            results = work()
        except BaseException:
            self._abandon()
            raise
        self._graph.capture_end()
        return results

    def _abandon(self) -> None:
        """After a broken capture, torch draws no random numbers until one has ended well."""
        with contextlib.suppress(RuntimeError):
            self._graph.capture_end()
        scratch, trivial = torch.zeros(1, device=self._device), torch.cuda.CUDAGraph()
        trivial.capture_begin(capture_error_mode="thread_local")
        scratch.zero_()
        trivial.capture_end()


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """Whatever waits for the device raises, on every thread.

    A capture would find that too, but on some versions of torch a broken one keeps its memory.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Collecting garbage may free another graph, which would break a capture."""
    was_on = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


KINDS: dict[str, Callable[[torch.device], Graph]] = {"cuda": CudaGraph}
"""By the type of device."""
