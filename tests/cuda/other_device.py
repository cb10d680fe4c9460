"""A device that is not the CPU, and has CUDA's rules, for the operators in eager mode.

Its tensors say that they are on the meta device, and keep their elements on the CPU.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")

# Operators that have integer kernels only on the CPU.
_ONLY_FLOATS = ("mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm", "convolution")
_ONLY_FLOATS += ("max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d")
_ONLY_FLOATS += ("upsample_bilinear2d", "upsample_bicubic2d", "_upsample_bilinear2d_aa")
# All that these types are trusted with. The CPU has more, such as `mul`.
_STORED_ONLY = (torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2)
_MOVES = ("_to_copy", "copy_", "clone", "_unsafe_view", "cat", "stack", "eq", "ne")
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Elsewhere(torch.Tensor):
    is_meta = False

    @staticmethod
    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        tensor.held = held
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("a tensor has left its device's context")

    def tolist(self):
        return self.cpu().tolist()


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []

    def _check(self, func, tensors):
        name = func.overloadpacket.__name__
        computes = not func.is_view and name not in _MOVES and not name.startswith("new_")
        is_missing = name in _ONLY_FLOATS and not tensors[0].is_floating_point()
        if is_missing or (computes and tensors[0].dtype in _STORED_ONLY):
            raise NotImplementedError(f"CUDA has no {name} for {tensors[0].dtype}")
        strays = [x for x in tensors if not isinstance(x, Elsewhere) and x.dim()]
        if strays and name != "copy_":
            raise RuntimeError(f"{name} is given tensors on two devices")
        is_plain_index = name == "index" and all(x.dtype != torch.bool for x in tensors[1:])
        if not _READS.isdisjoint(func.tags) and not is_plain_index:
            self.waits.append(name)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_from_device = any(isinstance(x, Elsewhere) for x in tensors)
        is_to_device = kwargs["device"] == DEVICE if kwargs.get("device") else is_from_device
        if is_from_device:
            self._check(func, tensors)
        if tensors and is_from_device != is_to_device and func is torch.ops.aten._to_copy.default:
            self.waits.append("a copy")
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        given, named = tree_map_only(Elsewhere, lambda x: x.held, (args, kwargs))
        result = func(*given, **named)
        if func._schema.is_mutable and func._schema.arguments[0].alias_info:
            if torch.Tag.inplace_view in func.tags and isinstance(args[0], Elsewhere):
                with torch._C._DisableTorchDispatch():
                    args[0].as_strided_(result.shape, result.stride())
            return args[0]
        return tree_map_only(torch.Tensor, Elsewhere, result) if is_to_device else result


class _Literals(TorchFunctionMode):
    """`torch.tensor` would drop the elements of a tensor on the meta device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") in (DEVICE, "meta"):
            return func(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        return func(*args, **kwargs)


def moved(value):
    return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), value)


@contextlib.contextmanager
def other_device():
    """Yields an object whose `waits` lists the calls at which the host would wait for a GPU."""
    with torch.no_grad(), _Literals(), _Operators() as operators:
        yield operators
