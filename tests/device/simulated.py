"""An accelerator made of CPU tensors, as strict as CUDA and MPS together.

Its values are real. It refuses mixed devices and float64, rounds products to TF32 where torch's
settings allow that, has its own generator, and records what would make the host wait. Install it
before the process's first backward pass. It rests on a private part of torch.
"""

import traceback
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "toy"
WAITS = []  # The file and line of each.
GENERATORS_TOUCHED = set()
RULES = SimpleNamespace(has_float64=False, memory=float("inf"))

aten = torch.ops.aten
_GENERATOR = torch.Generator()
_LIBRARIES = []
_COPIES = {"copy_", "_to_copy"}
_INDEXERS = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Their results are Python values, or have shapes that depend on values.
_READERS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"}
_PRODUCTS = {
    "convolution": (torch.backends.cudnn.conv, (0, 1)),
    "mm": (torch.backends.cuda.matmul, (0, 1)),
    "addmm": (torch.backends.cuda.matmul, (1, 2)),
}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        if held.dtype == torch.float64 and not RULES.has_float64:
            raise TypeError(f"The device {NAME} has no float64.")
        if held.nbytes > RULES.memory:
            raise torch.OutOfMemoryError(f"{NAME} is out of memory")
        layout = held.shape, held.stride(), held.storage_offset()
        remote = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=f"{NAME}:0")
        remote.held = held
        return remote

    @classmethod
    def __torch_dispatch__(cls, operator, _types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    def __repr__(self):
        return f"Remote({self.held})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            twin = torch.nn.Parameter(twin, self.requires_grad)
        return memo.setdefault(id(self), twin)


def _wait():
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if file != __file__ and "/torch/" not in file:
            return WAITS.append(f"{file}:{line}")
    return WAITS.append("in the backward pass")


def _on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, Remote)


def _mapped(kind, change, value):
    """An operator's arguments nest only in lists and tuples, and pytree is slow."""
    if type(value) in (list, tuple):
        return type(value)(_mapped(kind, change, part) for part in value)
    return change(value) if isinstance(value, kind) else value


def _held(value):
    return _mapped(Remote, lambda one: one.held, value)


def _enforce(name, args, kwargs, leaves):
    checked = *args, *kwargs.values()
    if name in _COPIES:
        arriving = name == "copy_" and _on_host(args[1])
        queued = arriving and (any(args[2:]) or kwargs.get("non_blocking"))
        if (arriving or leaves) and not queued and args[0].numel():
            _wait()
        return
    if name in _INDEXERS:
        if _on_host(args[0]):
            raise RuntimeError(f"A tensor on the CPU cannot take indices on {NAME}.")
        indices = [index for index in args[1] if index is not None]
        if any(_on_host(index) or index.dtype == torch.bool for index in indices):
            _wait()
        checked = args[2:]
    tensors = []
    _mapped(torch.Tensor, tensors.append, checked)
    if any(_on_host(value) and value.ndim for value in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device in {name}.")
    if name in _READERS:
        _wait()


@contextmanager
def _drawing(operator):
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        yield
        return
    hosts = torch.get_rng_state()
    torch.set_rng_state(_GENERATOR.get_state())
    yield
    _GENERATOR.set_state(torch.get_rng_state())
    torch.set_rng_state(hosts)


def _with_ten_bits(values):
    mantissa, exponent = values.frexp()
    return ((mantissa * 2**11).round() / 2**11).ldexp(exponent)


def _dispatch(operator, args, kwargs):
    name, target = operator.overloadpacket.__name__, kwargs.get("device")
    leaves = _on_host(args[0]) if name == "copy_" else target and torch.device(target).type == "cpu"
    _enforce(name, args, kwargs, leaves)
    plain, options = _held(list(args)), {key: _held(value) for key, value in kwargs.items()}
    if target:
        options["device"] = "cpu"
    setting, factors = _PRODUCTS.get(name, (None, ()))
    for at in factors if setting and setting.fp32_precision == "tf32" else ():
        plain[at] = _with_ten_bits(plain[at])
    with _drawing(operator):
        result = operator(*plain, **options)
    if leaves:
        return result
    result = _mapped(torch.Tensor, Remote, result)
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, result)
    is_in_place = any(one.alias_info for one in operator._schema.returns[:1])
    return kwargs.get("out", args[0] if args else None) if is_in_place else result


def _filled_from_host(source, target, _non_blocking=False):
    return target.copy_(source)


def _touch(device):
    GENERATORS_TOUCHED.add(device if isinstance(device, int) else torch.device(device).index)


def install():
    """It claims to be one of two, so that touching the other can be seen."""
    backend = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 2,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        manual_seed=_GENERATOR.manual_seed,
        manual_seed_all=lambda seed: (
            GENERATORS_TOUCHED.update((0, 1)) or _GENERATOR.manual_seed(seed)
        ),
        get_rng_state=lambda device: _touch(device) or _GENERATOR.get_state(),
        set_rng_state=lambda state, device: _touch(device) or _GENERATOR.set_state(state),
    )
    _setup_privateuseone_for_python_backend(NAME, backend)
    torch.__future__.set_swap_module_params_on_conversion(True)

    kernels, autocast = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _LIBRARIES.extend((kernels, autocast))
    makers = aten.empty.memory_format, aten.empty_strided.default, aten.eye.default
    for maker in (*makers, aten.arange.default, aten.arange.start, aten.arange.start_step):
        kernels.impl(maker, lambda *a, maker=maker, **k: _dispatch(maker, a, k), "PrivateUse1")
    kernels.impl("_copy_from", _filled_from_host, "PrivateUse1")
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return torch.device(NAME, 0)
