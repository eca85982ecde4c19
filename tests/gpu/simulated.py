"""A simulated GPU, which computes on the CPU under CUDA's rules.

It refuses tensors on mixed devices, can round convolutions as TF32 does, and counts operations and waits for the
device. It has no LSTM, cuDNN or NCCL, and says nothing about time. Importing it patches torch for good, so it needs a
process of its own, in which it is imported before avalanche_ext.

It is torch's PrivateUse1 backend, whose tensors here point at host memory. Every operation that has a CUDA kernel gets
one that checks the devices, counts, and runs the CPU's kernel. Our package is compiled with "cuda" spelt as this
device, so that its CUDA branches run.
"""

import collections
import contextlib
import importlib.machinery
import re
import sys
import types
import weakref

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
counts = collections.Counter()  # by ("op" or "wait", the operation, the line of ours that called it)
memory = {"now": 0, "peak": 0}
flags = {"sync": "default", "tf32": False}
_OUR_FILES = re.compile(r"/(avalanche(?:_ext)?/.*)")
_generator = torch.Generator()

_module = types.ModuleType(f"torch.{NAME}")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    device=lambda _: contextlib.nullcontext(),
    synchronize=lambda *_: None,
    init=lambda: None,
    reset_peak_memory_stats=lambda _: None,
    max_memory_allocated=lambda _: 1,
    manual_seed=_generator.manual_seed,
    manual_seed_all=_generator.manual_seed,
    get_rng_state=lambda *_: _generator.get_state(),
    set_rng_state=lambda state, *_: _generator.set_state(state),
    get_device_name=lambda *_: "simulated GPU",
    get_amp_supported_dtype=lambda: [torch.half, torch.bfloat16],
    set_sync_debug_mode=lambda mode: flags.update(sync=mode),
)
_setup_privateuseone_for_python_backend(NAME, _module)
torch.autograd.set_multithreading_enabled(False)
DEVICE, _CPU, aten = torch.device(NAME, 0), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), torch.ops.aten

VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to", "set_"}
WITHOUT_KERNEL = {"empty", "empty_strided", "resize_", "set_"}
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "unique_consecutive"}
WAITING |= {"bincount", "_linalg_eigh", "_linalg_svd", "repeat_interleave"}
NOT_DETERMINISTIC = {"_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward", "grid_sampler_2d_backward"}
NOT_DETERMINISTIC |= {"histc", "kthvalue"}  # The last is so only in older versions of torch.
INDEXING = {"index", "_index_put_impl_"}
TAKING_CPU_SCALARS = ("_foreach", "_fused", "masked_fill", "fill_", "index_fill", "_index_put", "add", "mul", "div")
TAKING_CPU_SCALARS += ("sub", "lerp", "eq", "ne", "lt", "gt", "le", "ge")
WITHOUT_CUDA_KERNEL = ["_copy_from", "convolution", "convolution_backward", "_lazy_clone"]


def total(kind):
    return sum(count for key, count in counts.items() if key[0] == kind)


def _count(kind, operation):
    frame = sys._getframe(2)
    while frame and not (found := _OUR_FILES.search(frame.f_code.co_filename)):
        frame = frame.f_back
    counts[kind, operation, f"{found[1]}:{frame.f_lineno}" if frame else "?"] += 1
    if kind == "wait" and flags["sync"] == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation ({operation})")


def _track(nbytes):
    memory["now"] += nbytes
    memory["peak"] = max(memory["peak"], memory["now"])


def _on_host(tensor):
    alias, host = torch.empty(0, dtype=tensor.dtype), getattr(tensor.untyped_storage(), "host", None)
    return alias if host is None else alias.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host
    _track(host.nbytes())
    weakref.finalize(storage, _track, -host.nbytes())
    return storage


def _on_device(tensor, into=None):
    into = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
    place = _storage(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, into, *place)


def _mapped(change, x):
    return type(x)([_mapped(change, item) for item in x]) if type(x) in (list, tuple) else change(x)


def _as_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) if x.dtype == torch.float32 else x


def _copy(source, target, non_blocking=False):
    if source.device == target.device:
        _count("op", "copy_")
    elif not non_blocking:
        _count("wait", "copy to the device" if source.is_cpu else "copy to the host")
    (target if target.is_cpu else _on_host(target)).copy_(source if source.is_cpu else _on_host(source))
    return target


def _layout(tensor):
    return tuple(stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def _kernels(name, args):
    """A batched operation is one kernel only if all its tensors have one type, and partners have one layout."""
    lists = [arg for arg in args if type(arg) in (list, tuple) and arg and isinstance(arg[0], torch.Tensor)]
    if not name.startswith("_foreach") or not lists:
        return 1
    has_one_type = len({tensor.dtype for tensors in lists for tensor in tensors}) == 1
    are_alike = all(len(set(map(_layout, partners))) == 1 for partners in zip(*lists, strict=True))
    return 1 if has_one_type and are_alike else len(lists[0])


def _check_rules(name, args):
    if name.startswith("_fused_adam"):
        for row in zip(*args[:4], strict=True):
            if len({(tensor.dtype, _layout(tensor)) for tensor in row}) > 1:
                raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")
    is_refused = name in NOT_DETERMINISTIC or (name == "median" and len(args) > 1)
    if is_refused and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name} does not have a deterministic implementation on CUDA")


@contextlib.contextmanager
def _devices_generator():
    kept = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    yield
    _generator.set_state(torch.get_rng_state())
    torch.set_rng_state(kept)


def _kernel(op, name):
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    takes_scalars = torch.Tag.pointwise in op.tags or name.startswith(TAKING_CPU_SCALARS)

    def run(*args, **kwargs):
        originals = {}

        def lowered(x, is_index=False):
            if isinstance(x, torch.Generator) and x.device.type == "cpu":
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            if not isinstance(x, torch.Tensor):
                return torch.device("cpu") if isinstance(x, torch.device) else x
            if is_index and (x.is_cpu or x.dtype == torch.bool):
                _count("wait", "index on the host" if x.is_cpu else "boolean index")
            if not x.is_cpu:
                alias = _on_host(x)
                originals[id(alias)] = x, alias, alias.data_ptr(), alias.shape
                return alias
            if not is_index and (x.dim() or not takes_scalars):
                raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu! ({op})")
            return x

        def lifted(y):
            if not isinstance(y, torch.Tensor):
                return y
            return originals[id(y)][0] if id(y) in originals else _on_device(y)

        if name in INDEXING and args[0].is_cpu:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        args = [_mapped(lambda x, at=at: lowered(x, name in INDEXING and at == 1), arg) for at, arg in enumerate(args)]
        kwargs = {key: _mapped(lowered, value) for key, value in kwargs.items()}
        if name not in WITHOUT_KERNEL:
            for _ in range(_kernels(name, args)):
                _count("op", name)
        if name in WAITING:
            _count("wait", name)
        if flags["tf32"] and name == "convolution" and args[-1] == 1:  # Depthwise kernels stay exact.
            args[:2] = map(_as_tf32, args[:2])
        _check_rules(name, args)
        with _devices_generator() if is_random else contextlib.nullcontext():
            result = (op.overloadpacket if name.startswith("bitwise") else op)(*args, **kwargs)  # Numbers come bare.
        for x, alias, pointer, shape in originals.values():
            if (alias.data_ptr(), alias.shape) != (pointer, shape):  # The operation has resized it.
                _on_device(alias, x)
        return _mapped(lifted, result)

    return run


def _view(op):
    return lambda *args, **kwargs: op.redispatch(_CPU, *args, **kwargs)


def _register_kernels(library):
    with_cuda_kernel = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    for full_name in {*with_cuda_kernel, *(f"aten::{op}" for op in WITHOUT_CUDA_KERNEL)}:
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        if full_name.startswith("aten::") and not name.startswith("_fused_rms_norm"):
            op = getattr(getattr(aten, name), overload or "default")
            special = {"_copy_from": _copy, "_lazy_clone": torch.clone}.get(name)
            library.impl(op, _view(op) if name in VIEWS else special or _kernel(op, name), "PrivateUse1")


def _autocast(op, dtype=None):
    def cast(x):
        is_lowered = isinstance(x, torch.Tensor) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(dtype or torch.get_autocast_dtype(NAME)) if is_lowered else x

    def run(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
            return op(*map(cast, args), **kwargs)

    return run


def _register_autocast(library, fallback):
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in (aten.linear, aten.conv2d, aten.matmul, aten.mm, aten.addmm, aten.bmm):
        library.impl(op.default, _autocast(op.default), "AutocastPrivateUse1")
    softmaxes = aten.log_softmax.int, aten.softmax.int
    for op in (aten.nll_loss.default, aten.kl_div.default, aten.layer_norm.default, *softmaxes):
        library.impl(op, _autocast(op, torch.float32), "AutocastPrivateUse1")


def _pin_memory(tensor, *_):
    if not tensor.is_cpu:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return tensor.clone()


def _clone_storage(storage, plain=torch.UntypedStorage.clone):
    """The backend has no allocator, which deepcopy would use."""
    return _storage(storage.host.clone()) if hasattr(storage, "host") else plain(storage)


def _apply(self, fn, recurse=True, plain=torch.nn.Module._apply):
    """Between CPU and CUDA, `to` keeps each Parameter object, and so ties, hooks and optimizers."""
    for parameter in self.parameters(recurse):
        if (moved := fn(parameter.detach())).device != parameter.device:
            hooks, parameter._backward_hooks = list((parameter._backward_hooks or {}).values()), None
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(moved, parameter.requires_grad))
            list(map(parameter.register_hook, hooks))
    return plain(self, fn, recurse)


def _get_code(loader, name, plain=importlib.machinery.SourceFileLoader.get_code):
    if not name.startswith("avalanche_ext"):
        return plain(loader, name)
    return compile(re.sub(r"\bcuda\b", NAME, loader.get_source(name)), loader.path, "exec")


_libraries = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_register_kernels(_libraries[0])
_register_autocast(*_libraries)
torch.Tensor.pin_memory, torch.UntypedStorage.clone, torch.nn.Module._apply = _pin_memory, _clone_storage, _apply
torch.accelerator.empty_cache = lambda: None
torch.serialization.register_package(0, lambda _: None, lambda s, at: _storage(s) if at.startswith(NAME) else None)
importlib.machinery.SourceFileLoader.get_code = _get_code
