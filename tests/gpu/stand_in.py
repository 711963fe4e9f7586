"""A device for machines that have no GPU. Its tensors lie in the host's memory, and each op runs on the CPU.

It refuses what a GPU would refuse, and counts what a GPU would wait for. It says nothing of speed, streams,
FlashAttention or NCCL. `install` changes torch for good, so it needs a process of its own.
"""

import collections
import contextlib
import functools
import platform
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from lowprec.kernels import matmul
from lowprec.precision.kinds import DEVICE_KINDS

NAME = "standin"
_OPS = torch.library.Library("aten", "IMPL")
_CPU, _LISTS, _TENSORS = torch.device("cpu"), {list, tuple}, {torch.Tensor, torch.nn.Parameter}
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset
# Ops that have one kernel for all devices, which would send an unknown device elsewhere.
_SHARED = {"_to_copy", "copy_", "convolution", "convolution_backward"}
_PLUMBING = re.compile(r"/(torch|triton)/|/stand_in.py")
_PRODUCTS = {"mm", "addmm", "bmm"}
_COPIES = {"_to_copy", "copy_"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}  # whose indices may be on the CPU
# Their results, or the shapes of those, are values that the host needs.
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_linalg_check_errors"}
_READS |= {"_unique2", "unique_dim", "unique_consecutive"}
_VIEWS = {"view", "as_strided", "_reshape_alias", "unfold"}
_FREE = {"empty", "empty_strided", "resize_", "set_"}


@dataclass
class Tally:
    """Each count is by the source line that caused it."""

    launches: collections.Counter = field(default_factory=collections.Counter)
    reads: collections.Counter = field(default_factory=collections.Counter)
    uploads: collections.Counter = field(default_factory=collections.Counter)  # those that wait for the device
    bytes_read: int = 0
    product_shapes: set = field(default_factory=set)


state = SimpleNamespace(is_mac=False, tally=None, recording=None, current=[], refusals=[])


@contextlib.contextmanager
def counting():
    state.tally = Tally()
    try:
        yield state.tally
    finally:
        state.tally = None


def _refuse(error):
    """It is also noted, since lowprec would take an error in a trial as a reason to leave that part stock."""
    state.refusals.append(error)
    raise error


def _count(kind, bytes_read=0):
    if kind != "launches" and state.recording is not None:
        _refuse(RuntimeError(f"operation not permitted when stream is capturing (one of the host's {kind})"))
    if state.tally:
        state.tally.bytes_read += bytes_read
        frame = sys._getframe()
        while frame.f_back and _PLUMBING.search(frame.f_code.co_filename):
            frame = frame.f_back
        getattr(state.tally, kind)[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1


def _is_ours(tensor):
    return not (tensor.is_cpu or tensor.is_meta)


def _tensors(values):
    """Those among `values`, or in lists there."""
    found = []
    for value in values:
        if type(value) in _TENSORS:
            found.append(value)
        elif type(value) in _LISTS and value and type(value[0]) is not int:
            found += _tensors(value)
    return found


def _on_host(value):
    """The same memory, on the CPU."""
    kind = type(value)
    if kind in _LISTS:
        return [each if type(each) is int else _on_host(each) for each in value]
    if kind in _TENSORS and _is_ours(value):
        layout = value.storage_offset(), value.shape, value.stride()
        return torch.empty(0, dtype=value.dtype, device=_CPU).set_(value.untyped_storage().host, *layout)
    if kind is torch.UntypedStorage:
        return value.host
    return _CPU if kind is torch.device and value.type == NAME else value


def _over(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
    storage.host = host  # which keeps the memory alive
    return storage


def _clone(storage, stock):
    return _over(stock(storage.host)) if storage.device.type == NAME else stock(storage)


def _on_device(tensor, storages, into):
    """The same memory, on the device. It takes any of `storages` that it is a view of."""
    host = tensor.untyped_storage()
    storage = next((each for each in storages if each.host is host and each.nbytes() == host.nbytes()), None)
    storage = _over(host) if storage is None else storage
    into = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    _SET.redispatch(_CPU_KEY, into, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return into


def _check(name, tensors, kwargs):
    strangers = [each for each in tensors if each.is_cpu and each.ndim]
    if name in _INDEXING:
        strangers = [each for each in strangers if each.is_floating_point() or each is tensors[0]]
    if (strangers and name not in _COPIES) or kwargs.get("generator") is not None:
        _refuse(RuntimeError(f"Expected all tensors and generators of {name} to be on the same device"))
    dtypes = [kwargs.get("dtype"), *(each.dtype for each in tensors if each.ndim or not each.is_cpu)]
    if state.is_mac and torch.float64 in dtypes:
        _refuse(TypeError(f"{name} takes float64, which MPS does not have"))


def _account(name, args, kwargs, tensors):
    """Count the op, and say whether its results are on the device."""
    if name in _COPIES:
        source = args[name == "copy_"]
        target = args[0].device if name == "copy_" else kwargs.get("device") or source.device
        if target.type != NAME:
            if target.type == "cpu":
                _count("reads", source.nbytes)
            return False
        if (
            torch.is_tensor(source)
            and source.is_cpu
            and (not kwargs.get("non_blocking") or state.recording is not None)
        ):
            _count("uploads")
    indices = _tensors(args[1:2]) if name in _INDEXING else []
    is_masked = any(each.dtype == torch.bool and _is_ours(each) for each in indices)
    if name in _READS or is_masked or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        _count("reads", 1)
    elif any(each.is_cpu and each.ndim for each in indices):
        _count("uploads")
    if name not in _FREE:
        _count("launches")
    if state.tally and name in _PRODUCTS:
        state.tally.product_shapes.add(tuple(each.shape for each in tensors))
    return True


def _run(op, name, numbers_at, *args, **kwargs):
    tensors = _tensors((*args, *kwargs.values()))
    _check(name, tensors, kwargs)
    stays = _account(name, args, kwargs, tensors)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        host_args, host_kwargs = _on_host(args), {key: _on_host(value) for key, value in kwargs.items()}
        twins = _tensors((*host_args, *host_kwargs.values()))
        for place in numbers_at:  # torch has unwrapped these, and few ops take them back as they are
            if place < len(args) and isinstance(number := args[place], int | float):
                host_args[place] = torch.tensor(number, dtype=torch.result_type(twins[0], number), device=_CPU)
        result = op(*host_args, **host_kwargs)
        if state.recording is not None and name not in _FREE:
            state.recording.append(functools.partial(_replay, op, host_args, host_kwargs, result))
        storages = [each.untyped_storage() for each in tensors if _is_ours(each)]
        storages += [each for each in args if type(each) is torch.UntypedStorage]

        def returned(value):
            if type(value) in _LISTS:
                return type(value)(map(returned, value))
            if not (stays and isinstance(value, torch.Tensor)):
                return value
            # One of the arguments, if it was written to. It may have been resized as well.
            given = next((own for own, twin in zip(tensors, twins, strict=True) if twin is value), None)
            return _on_device(value, storages, given)

        return returned(result)


def _replay(op, args, kwargs, recorded):
    for old, new in zip(_tensors([recorded]), _tensors([op(*args, **kwargs)]), strict=True):
        if old is not new:
            old.copy_(new)


def _summed_in_fp32(op, *tensors, **kwargs):
    """As on a GPU, and many times faster than torch's 16-bit products on a CPU."""
    if len({each.dtype for each in tensors}) > 1 or tensors[0].element_size() > 2:
        return op(*tensors, **kwargs)
    return op(*(each.float() for each in tensors), **kwargs).to(tensors[0].dtype)


def _wide_product(a, b, dtype):
    if state.is_mac:
        raise NotImplementedError("mm has no out_dtype on MPS")
    return _run(lambda a, b: a.to(dtype) @ b.to(dtype), "mm", [], a, b)


class _Graph:
    """Like CUDA's, it keeps the launches and their buffers, and none of the Python between them."""

    def __init__(self):
        self.launches = []

    def replay(self):
        _count("launches")
        for launch in self.launches:
            launch()


class _Runtime(_DummyBackendModule):
    """In the place of `torch.cuda`."""

    CUDAGraph = _Graph

    @contextlib.contextmanager
    def graph(self, graph, stream):
        state.recording = graph.launches
        try:
            yield
        finally:
            state.recording = None

    @contextlib.contextmanager
    def device(self, device):
        state.current.append(device)
        try:
            yield
        finally:
            state.current.pop()

    def current_stream(self):
        return SimpleNamespace(wait_stream=lambda other: None)

    Stream = current_stream

    def stream(self, stream):
        return contextlib.nullcontext()

    def get_device_properties(self, device):
        return SimpleNamespace(name="A stand-in", major=8, minor=0)

    def get_arch_list(self):
        return ["sm_80"]

    def mem_get_info(self, device):
        return 16 << 30, 16 << 30

    def memory_reserved(self, device):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, saved, device=None):
        torch.set_rng_state(saved)


def _interpret_on_host():
    from triton.runtime.interpreter import GridExecutor

    stock = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        if not all(map(_is_ours, _tensors(args))):
            _refuse(ValueError("A pointer argument cannot be accessed from Triton (cpu tensor?)"))
        _count("launches")
        call = functools.partial(stock, executor, *_on_host(args), **kwargs)
        if state.recording is not None:
            state.recording.append(call)
        call()

    GridExecutor.__call__ = launch


def _kernel(op, name, overload):
    if name in _VIEWS:  # they touch no values, so the CPU's kernels serve as they are
        return functools.partial(op.redispatch, _CPU_KEY)
    tensors_at = [place for place, each in enumerate(op._schema.arguments) if str(each.type) == "Tensor"]
    numbers_at = [] if torch._C._should_allow_numbers_as_tensors(name) else tensors_at
    on_host = functools.partial(_summed_in_fp32, op) if name in _PRODUCTS and not overload else op._op
    if name == "histc" and not overload:  # which takes integers on a GPU alone
        on_host = lambda x, *rest: op(x.float(), *rest).to(x.dtype)  # noqa: E731
    return functools.partial(_run, on_host, name, numbers_at)


@functools.cache
def install():
    _setup_privateuseone_for_python_backend(NAME, _Runtime())
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, full = qualified.partition("::")
        name, _, overload = full.partition(".")
        if space != "aten" or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if has_kernel(qualified, "CPU") or name in _SHARED:
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            _OPS.impl(op, _kernel(op, name, overload), "PrivateUse1")
    _OPS.impl("mm.dtype", _wide_product, "PrivateUse1")
    torch.UntypedStorage.clone = functools.partialmethod(_clone, torch.UntypedStorage.clone)  # for deepcopy
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.backends.cuda.can_use_flash_attention = lambda *_: False  # as on a T4
    platform.mac_ver = lambda: ("15.0", (), "arm64")
    _interpret_on_host()


def act_as(kind, monkeypatch):
    """Give the device the description of "cuda" or of "mps", and let `auto` find it."""
    install()
    state.refusals.clear()
    matmul._sums_into_fp32.cache_clear()
    monkeypatch.setattr(state, "is_mac", kind == "mps")
    monkeypatch.setitem(DEVICE_KINDS, NAME, DEVICE_KINDS[kind])
    DEVICE_KINDS["cpu"] = DEVICE_KINDS.pop("cpu")  # last again
    return torch.device(NAME, 0)
