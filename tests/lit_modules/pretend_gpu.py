"""A second device that calls itself `cuda` and raises where tensors are mixed. Its arithmetic runs on the CPU.

PyTorch's hook for Python back ends gives a device of another name, which neither Lightning's accelerator nor
transformers nor bitsandbytes would treat as a GPU. So two of PyTorch's modes do the work: one answers for a tensor's
device in Python, and the other checks each operation, those of the backward pass included. A tensor's device is a note
on its storage, so views share it.
"""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from types import FunctionType, SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._python_dispatch import TorchDispatchMode

CPU = torch.device("cpu")
aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
"""They take indices from the CPU."""
COPYING = {aten.copy_, aten._foreach_copy_}
BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        if tensor.layout is not torch.strided:
            with torch._C._DisableTorchDispatch():
                tensor = tensor._values() if tensor.is_sparse else tensor.values()
        return tensor.untyped_storage()


def gpu_of(tensor):
    return getattr(_storage(tensor), "pretend_gpu", None)


def _place(tensor, gpu):
    _storage(tensor).pretend_gpu = gpu
    return tensor


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, gpu):
        context.origin = gpu_of(tensor)
        return _place(tensor.clone(), gpu)

    @staticmethod
    def backward(context, gradient):
        return _place(gradient.clone(), context.origin), None


class _Operations(TorchDispatchMode):
    """Refuses mixed inputs, and puts the outputs where the inputs are."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operation.is_view or operation.namespace == "c10d":
            return operation(*arguments, **keywords)
        inputs = list(_tensors([*arguments, *keywords.values()]))
        places = [gpu_of(tensor) for tensor in inputs]
        gpu = next((place for place in places if place), None)
        if gpu and operation.overloadpacket is aten.copy_ and torch._C._current_graph_task_id() >= 0:
            _place(inputs[0], gpu)  # A gradient formula in C++ made it on what it took for its input's device.
        if gpu is None or operation.overloadpacket in COPYING:
            return operation(*arguments, **keywords)
        if operation.overloadpacket is aten._pack_padded_sequence and places == [gpu, None]:
            packed, batch_sizes = operation(*arguments, **keywords)  # Lengths stay on the CPU.
            return _place(packed, gpu), batch_sizes
        self.machine.operations += 1
        checked = list(zip(inputs, places, strict=True))
        if operation.overloadpacket in INDEXING and places[0]:
            checked = [pair for pair in checked if pair[1] or pair[0].is_floating_point()]
        # A scalar on the CPU may take part in any operation.
        strays = [place for tensor, place in checked if place != gpu and (place or tensor.dim())]
        if strays:
            raise RuntimeError(f"{operation} got tensors on two devices, {gpu} and {strays[0] or CPU}")
        result = operation(*arguments, **keywords)
        for tensor in _tensors([result]):
            if not any(tensor is given for given in inputs):
                _place(tensor, gpu)
        return result


class _Interface(TorchFunctionMode):
    """Answers what Python asks about devices, and turns a request for a GPU into a noted copy."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine
        self.handlers = {
            Tensor.device.__get__: lambda tensor: gpu_of(tensor) or tensor.device,
            Tensor.is_cuda.__get__: lambda tensor: gpu_of(tensor) is not None,
            Tensor.is_cpu.__get__: lambda tensor: tensor.is_cpu and not gpu_of(tensor),
            Tensor.cpu: lambda tensor: self.moved(tensor, None),
            Tensor.cuda: lambda tensor, device="cuda": self.moved(tensor, machine.gpu(device)),
            Tensor.to: self.to,
            Tensor.numpy: self.numpy,
            Tensor.__array__: lambda tensor, dtype=None: self.numpy(tensor).astype(dtype or tensor.numpy().dtype),
            Tensor.new_tensor: lambda like, data, **options: self.moved(like.new_tensor(data, **options), gpu_of(like)),
        }

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if handler := self.handlers.get(function):
            return handler(*arguments, **keywords)
        if function in BACKWARD:  # Recomputed layers and hand-written gradients ask about devices too.
            with self:
                return redispatch_function(function, types, arguments, keywords)
        if function is torch.nn.functional.scaled_dot_product_attention and gpu_of(arguments[0]):
            self.machine.cudnn_allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        if keywords.get("device") is not None and function is not torch._C._nn._parse_to:
            gpu = self.machine.gpu(keywords["device"])
            result = function(*arguments, **keywords | ({"device": CPU} if gpu else {}))
            given = any(result is value for value in arguments)
            return self.moved(result, gpu) if given else _place(result, gpu)
        if isinstance(function, FunctionType) and function.__module__ == "torch.nn.functional":
            with self:
                return redispatch_function(function, types, arguments, keywords)
        return function(*arguments, **keywords)

    @staticmethod
    def moved(tensor, gpu):
        return tensor if gpu_of(tensor) == gpu else _Transfer.apply(tensor, gpu)

    def to(self, tensor, *arguments, copy=False, **keywords):
        if arguments and isinstance(like := arguments[0], Tensor):
            arguments = (gpu_of(like) or like.device, like.dtype)
        arguments = [self.machine.gpu(value) if type(value) is int else value for value in arguments]
        device, dtype, _, _ = torch._C._nn._parse_to(*arguments, **keywords)
        tensor = tensor.to(dtype=dtype, copy=copy)
        if device is None:
            return tensor
        return tensor.to(device) if device.type == "meta" else self.moved(tensor, self.machine.gpu(device))

    @staticmethod
    def numpy(tensor, force=False):
        if gpu_of(tensor) and not force:
            raise TypeError("A tensor on a GPU cannot become an array. Copy it to the CPU first.")
        return tensor.numpy(force=force)


class Machine:
    def __init__(self, gpus):
        self.gpus = gpus
        self.current = 0
        self.free_bytes = 30 * 2**30
        self.operations = 0
        """How many ran on a GPU."""
        self.cudnn_allowed = set()
        """Whether cuDNN could have been chosen, for the attention calls on a GPU."""

    def gpu(self, device):
        """With its index. None for any other kind of device."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return None
        index = self.current if device.index is None else device.index
        if index >= self.gpus:
            raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
        return torch.device("cuda", index)

    def set_device(self, device):
        self.current = self.gpu(device).index

    def cuda_functions(self):
        constants = {
            "is_available": True,
            "is_initialized": True,
            "is_bf16_supported": True,
            "is_current_stream_capturing": False,
            "device_count": self.gpus,
            "get_device_name": "Pretend GPU",
            "get_device_capability": (9, 0),
            "get_device_properties": SimpleNamespace(memory_clock_rate=2_600_000, memory_bus_width=5120),
            "memory_allocated": 0,
            "memory_reserved": 0,
            "max_memory_allocated": 2**20,
            "get_rng_state": None,
            "get_rng_state_all": [],
        }
        idle = ("empty_cache", "synchronize", "reset_peak_memory_stats", "manual_seed", "manual_seed_all", "_lazy_init")
        constants |= dict.fromkeys((*idle, "set_rng_state", "set_rng_state_all", "Stream", "default_stream"))
        constants |= dict.fromkeys(("stream", "device"), nullcontext())
        return {name: lambda *_, value=value, **__: value for name, value in constants.items()} | {
            "set_device": self.set_device,
            "current_device": lambda: self.current,
            "mem_get_info": lambda *_: (self.free_bytes, 40 * 2**30),
            "get_rng_state": lambda *_: torch.get_rng_state(),
        }


def _library_patches(machine):
    """What libraries do with a GPU outside PyTorch's operations."""
    from lit_modules.quantization import bitsandbytes

    autocast = torch.autocast.__init__
    is_autocast_enabled = torch.is_autocast_enabled
    get_autocast_dtype = torch.get_autocast_dtype
    init_process_group = torch.distributed.init_process_group
    ddp = torch.nn.parallel.DistributedDataParallel.__init__

    def wrap_on_cpu(self, module, device_ids=None, **options):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # The reducer sees real devices.
            ddp(self, module, **options)

    return [
        patch.multiple(torch.cuda, **machine.cuda_functions()),
        # The modes hold for one thread, so weights are loaded on it.
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        patch("transformers.modeling_utils.caching_allocator_warmup"),
        patch.object(torch.autocast, "__init__", lambda self, device_type, *a, **k: autocast(self, "cpu", *a, **k)),
        patch("torch.is_autocast_enabled", lambda *_: is_autocast_enabled("cpu")),
        patch("torch.get_autocast_dtype", lambda *_: get_autocast_dtype("cpu")),
        patch("torch.distributed.init_process_group", lambda _, **options: init_process_group("gloo", **options)),
        patch.object(torch.nn.parallel.DistributedDataParallel, "__init__", wrap_on_cpu),
        # It would ask for the device from inside an operation, and compare the answer with one from outside.
        patch.dict("torch.utils.checkpoint._allowed_determinism_checks_to_fns", default=lambda x: (x.shape, x.dtype)),
        patch("torch.nn.LSTM.flatten_parameters"),
        patch.multiple(
            bitsandbytes().functional,
            get_paged=lambda *shape, dtype, device: torch.zeros(shape, dtype=dtype, device=device),
            fill=lambda tensor, value: tensor.fill_(value),
        ),
    ]


@contextmanager
def pretend_gpu(gpus=1):
    # These look for a GPU when they are imported, and must not remember one.
    import lightning  # noqa: F401
    import transformers.modeling_utils

    machine = Machine(gpus)
    patches = _library_patches(machine)
    import peft  # noqa: F401

    transformers.utils.is_torch_cuda_available()
    with ExitStack() as stack:
        for context in (*patches, _Interface(machine), _Operations(machine)):
            stack.enter_context(context)
        yield machine
