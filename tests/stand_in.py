"""A device that is as strict as a GPU, and computes on the CPU.

Its tensors are on `meta`, where they hold nothing. Each storage is given a twin on the CPU, and
every call is made on the twins.
"""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from distrl.agent.trainer import Trainer
from distrl.networks import devices, graphs
from distrl.roles.learner import loader
from distrl.runtime.plan import layout
from tests.tape import Tape

aten = torch.ops.aten
META, CPU = torch.device("meta"), torch.device("cpu")
RELABELED = {aten._to_copy, aten.copy_}
READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution}
WIDE_UNSIGNED = {torch.uint16, torch.uint32, torch.uint64}


class StandIn(TorchDispatchMode):
    """Refuses what CUDA would refuse and, unless it `may_wait`, what CUDA would wait for."""

    def __init__(self):
        super().__init__()
        self.generator, self.may_wait, self.received_bytes = torch.Generator(), True, 0
        self.spoil = lambda function, result: result
        """Changes the results of products, as a faulty device would."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, function.overloadpacket
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
        if not any(one.is_meta for one in tensors) and kwargs.get("device") != META:
            return function(*args, **kwargs)
        if function.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            with self:
                return function._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if function.is_view or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        self._judge(function, tensors, kwargs)
        twins = {id(one): _twin(one) if one.is_meta else one for one in tensors}
        on_cpu, named = tree_map_only(Tensor, lambda one: twins[id(one)], (args, kwargs))
        with self._drawing(torch.Tag.nondeterministic_seeded in function.tags):
            results = function(*on_cpu, **named | ({"device": CPU} if "device" in named else {}))
        if kind in PRODUCTS:
            results = self.spoil(kind, results)
        if kind is aten._to_copy and kwargs.get("device") == CPU:
            return results
        given = {id(twins[id(one)]): one for one in tensors}
        return tree_map_only(
            Tensor, lambda one: given[id(one)] if id(one) in given else _on_meta(one), results
        )

    def _judge(self, function, tensors, kwargs):
        kind, hosts = function.overloadpacket, [one for one in tensors if one.is_cpu]
        if "generator" in kwargs and kwargs["generator"] is not None:
            raise RuntimeError(f"{function} was given a generator of the CPU's")
        if kind in INDEXING and tensors[0].dtype in WIDE_UNSIGNED:
            raise RuntimeError(f"{function} is not implemented for {tensors[0].dtype}")
        if kind in PRODUCTS and not tensors[0].is_floating_point():
            raise RuntimeError(f"{function} is not implemented for integers")
        is_written = function._schema.is_mutable and tensors[0].is_cpu
        are_numbers = all(one.ndim == 0 for one in hosts) and torch.Tag.pointwise in function.tags
        is_indexed = kind in INDEXING and tensors[0].is_meta
        is_allowed = (are_numbers and not is_written) or is_indexed or kind is aten.fill_
        if hosts and not (is_allowed or kind in RELABELED):
            raise RuntimeError(f"{function} expected all tensors to be on the same device")
        if kind in RELABELED and tensors[-1].is_cpu:
            self.received_bytes += tensors[-1].nbytes
        is_masked = kind is aten.index and any(one.dtype == torch.bool for one in tensors[1:])
        is_read = kind in READS or is_masked or kwargs.get("device") == CPU
        if (hosts or is_read) and not self.may_wait:
            what = "has an operand on the CPU" if hosts else "waits for the device"
            raise RuntimeError(f"{function} {what}")

    @contextlib.contextmanager
    def _drawing(self, is_random):
        """From a generator of its own, as on a GPU."""
        if not is_random:
            yield
            return
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.generator.get_state())
            yield
            self.generator.set_state(torch.get_rng_state())


def _twin(tensor):
    storage = tensor.untyped_storage()
    if not hasattr(storage, "twin"):
        storage.twin = torch.UntypedStorage(storage.nbytes()).fill_(255)
    return _laid_out_as(tensor, storage.twin)


def _on_meta(tensor):
    storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device=META)
    storage.twin = tensor.untyped_storage()
    return _laid_out_as(tensor, storage)


def _laid_out_as(tensor, storage):
    empty = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextlib.contextmanager
def as_the_gpu(monkeypatch):
    """Within the block, it is what a plan takes for `cuda`. No capturable update may wait."""
    device = StandIn()
    make, move, update = torch.tensor, nn.Module.to, Trainer.update
    generator = devices.generator

    def tensor(data, *, device=None, **options):  # On `meta`, it would drop the data.
        return make(data, **options).to(device or CPU)

    def keeping_parameters(module, *arguments, **options):  # As a move to a GPU does.
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            return move(module, *arguments, **options)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)

    def strict_update(trainer, batch, *arguments, **options):
        is_first = not hasattr(trainer, "has_updated")  # It puts the schedules on the device.
        trainer.has_updated = True
        device.may_wait = is_first or not type(trainer.agent).capturable
        try:
            return update(trainer, batch, *arguments, **options)
        finally:
            device.may_wait = True

    monkeypatch.setattr(torch, "tensor", tensor)
    monkeypatch.setattr(nn.Module, "to", keeping_parameters)
    monkeypatch.setattr(Trainer, "update", strict_update)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "card", lambda _: "a stand-in")
    monkeypatch.setattr(
        devices, "generator", lambda one: device.generator if one == META else generator(one)
    )
    monkeypatch.setitem(graphs.KINDS, "meta", Tape)
    plan = layout.learner_device

    def on_meta(*arguments):
        name, why = plan(*arguments)
        return name.replace("cuda", "meta"), why

    monkeypatch.setattr(layout, "learner_device", on_meta)
    # A mode holds for one thread.
    entered = functools.partial(torch._C._push_on_torch_dispatch_stack, device)
    threads = functools.partial(ThreadPoolExecutor, initializer=entered)
    monkeypatch.setattr(loader, "ThreadPoolExecutor", threads)
    with device:
        yield device
