"""A stand-in for a CUDA graph that works on a CPU, and freezes the same things."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WAITS = (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero)


def _shares_memory(one, other):
    return one.untyped_storage() is other.untyped_storage()


class Tape(TorchDispatchMode):
    """Records each of torch's calls with its very tensors and numbers, and makes them again."""

    def __init__(self, device):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in WAITS:
            raise RuntimeError(f"{function} waits for the device")
        results = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, tree_leaves(results)))
        return results

    def capture(self, work):
        with self:
            return work()

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, recorded in self.calls:
            for old, new in zip(recorded, tree_leaves(function(*args, **kwargs)), strict=True):
                if old is not None and new is not None and not _shares_memory(old, new):
                    old.data.copy_(new)
