"""A stand-in for a CUDA card. Values stay on the CPU, each storage knows its side, and CUDA's rules apply.

It sees every call to PyTorch from Python. It does not see backward passes, kernels, CUDA graphs or autocast.
"""

import sys
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from captionkit.engine.graphs import filled_batch

CARD = torch.device("cuda", 0)
NEED_VALUES = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
NEED_VALUES |= {"nonzero", "unique", "masked_select", "bincount"}  # the result's shape depends on them
UNCHECKED = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "untyped_storage", "device", "is_set_to"}
# These group tensors by their true device, in C++, and then move others there.
GROUPING = ("clip_grad.py", "adam.py")


def tensors(value):
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors(part)]


def on_card(tensor):
    return getattr(tensor.untyped_storage(), "on_card", False)


def put_on_card(value):
    for tensor in tensors(value):
        tensor.untyped_storage().on_card = True
    return value


def is_card(device):
    return str(device).startswith("cuda")


def caller():
    frame = sys._getframe()
    while frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class SimulatedGPU(TorchFunctionMode):
    "`waits` counts, for each line of code, how often the host would have waited for the card."

    def __init__(self):
        super().__init__()
        self.waits = Counter()

    def wait(self):
        self.waits[caller()] += 1

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self.attribute(func, args[0])
        if name in UNCHECKED:
            return func(*args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name in ("to", "cpu", "cuda"):
            return self.moved(name, args[0], args[1:], kwargs)
        given, device = tensors([args, kwargs]), kwargs.get("device")
        involved = any(map(on_card, given))
        if involved:
            self.check(name, args, kwargs, given)
        if is_card(device):
            kwargs["device"] = "cpu"
        lands_on_card = involved if device is None else is_card(device)
        result = func(*args, **kwargs)
        if lands_on_card and name in ("tensor", "as_tensor", "new_tensor") and not any(map(on_card, tensors(args[-1]))):
            result = result.clone()
            if result.numel():
                self.wait()
        return put_on_card(result) if lands_on_card and name != "copy_" else result

    def attribute(self, getter, tensor):
        name = getter.__self__.__name__
        if not on_card(tensor):
            return getter(tensor)
        answers = {"device": CARD, "is_cuda": True, "is_cpu": False}
        return answers[name] if name in answers else put_on_card(getter(tensor))

    def moved(self, name, tensor, args, kwargs):
        device, dtype = {"cpu": "cpu", "cuda": CARD}.get(name, kwargs.get("device")), kwargs.get("dtype")
        for each in args:
            if isinstance(each, Tensor):
                device, dtype = CARD if on_card(each) else "cpu", each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            elif isinstance(each, str | torch.device):
                device = each
        stays = device is None or is_card(device) == on_card(tensor) or any(map(caller().__contains__, GROUPING))
        if not stays and (on_card(tensor) or not kwargs.get("non_blocking")):
            self.wait()
        result = tensor.to(dtype or tensor.dtype, copy=not stays or kwargs.get("copy", False))
        return put_on_card(result) if on_card(tensor) == stays else result

    def check(self, name, args, kwargs, given):
        "Of a call with a tensor on the card. A single number on the host may join in, except in a stack."
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        mixed = [each for each in given if not on_card(each) and (each.dim() or name in ("stack", "cat"))]
        if name in ("__getitem__", "__setitem__"):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            copied = any(isinstance(each, list | np.ndarray) for each in index) or (mixed and on_card(args[0]))
            if copied or any(each.dtype == torch.bool for each in tensors(index)):
                self.wait()
            mixed = [] if on_card(args[0]) and not tensors([each for each in args[2:] if tensors(index)]) else mixed
        blocking = name == "copy_" and mixed and not kwargs.get("non_blocking")
        if blocking or name in NEED_VALUES or (name == "repeat_interleave" and isinstance(args[:2][-1], Tensor)):
            self.wait()
        if mixed and name != "copy_" and not name.endswith("_like"):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")


@contextmanager
def simulated_gpu():
    "Within it, `device='cuda:0'` works."
    fork_rng = torch.random.fork_rng
    stand_ins = {
        "torch.cuda.is_bf16_supported": lambda **_: False,
        "torch.cuda.get_device_name": lambda _: "simulated",
        "torch.cuda.mem_get_info": lambda _: (2**34, 2**34),
        "torch.random.fork_rng": lambda devices: fork_rng([]),
        "torch.nn.LSTM.flatten_parameters": lambda _: None,
        "captionkit.engine.training.GraphedLoss": lambda loss, _: lambda batch: loss(filled_batch(batch)),
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*CUDA is not available")
        yield stack.enter_context(SimulatedGPU())
