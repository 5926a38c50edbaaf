"""``torch.cuda`` for the stand-in. The CPU build has its Python functions, but not the bindings that they call."""

import contextlib
import ctypes
import time
import warnings
from types import SimpleNamespace

import torch
import torch._dynamo  # it makes tables of torch.cuda's functions on import, and would look for the real bindings

from tests.standin_cuda import machine

CAPACITY = 80 * 2**30


class Usage(ctypes.Structure):
    """One device's counters, in bytes, as in csrc/memory.h."""

    _fields_ = [(name, ctypes.c_int64) for name in ("allocated", "peak", "capacity")]


def index_of(device):
    return torch.cuda._get_device_index(device, optional=True)


def install(library):
    for name, function in (_devices(library) | _memory(library) | _streams(library)).items():
        owners = [module for module in (torch.cuda, torch.cuda.memory, torch.cuda.random) if hasattr(module, name)]
        assert owners, f"torch.cuda has no {name}"
        for module in owners:
            setattr(module, name, function)
    torch.cuda._initialized = True
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(2))
    for generator in torch.cuda.default_generators:
        torch.ops.standin_cuda.set_default_generator(generator)
    _observe_out_of_memory(library)
    _let_storages_be_on_the_device()


def _devices(library):
    def exchange_device(index):
        before = library.standin_get_device()
        if index >= machine.device_count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        if index >= 0:
            library.standin_set_device(index)
        return before

    def get_device_properties(device=None):
        major, minor = machine.capability
        return SimpleNamespace(
            name="Stand-in", major=major, minor=minor, total_memory=CAPACITY, multi_processor_count=132, warp_size=32
        )

    return {
        "is_available": lambda: machine.device_count > 0,
        "device_count": lambda: machine.device_count,
        "current_device": lambda: library.standin_get_device(),
        "set_device": lambda device: exchange_device(torch.cuda._get_device_index(device)),
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "get_device_properties": get_device_properties,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or machine.capability >= (8, 0),
        "_lazy_init": lambda: None,
        "is_initialized": lambda: True,
    }


def _memory(library):
    library.standin_usage.restype = ctypes.POINTER(Usage)

    def usage(device):
        return library.standin_usage(index_of(device)).contents

    def memory_stats(device=None):  # nothing is cached, so what is reserved is what is allocated
        counters = {"current": usage(device).allocated, "peak": usage(device).peak}
        kinds = ("allocated", "active", "reserved")
        stats = {f"{kind}_bytes.all.{name}": value for kind in kinds for name, value in counters.items()}
        return stats | {"num_alloc_retries": 0}

    def reset_peak_memory_stats(device=None):
        usage(device).peak = usage(device).allocated

    def set_per_process_memory_fraction(fraction, device=None):
        usage(device).capacity = int(fraction * CAPACITY)

    def snapshot(device=None):
        segments = []

        @ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
        def visit(index, size):
            segments.append({"device": index, "blocks": [{"size": size, "state": "active_allocated"}]})

        library.standin_for_each_block(visit)
        return {"segments": segments}

    return {
        "memory_stats": memory_stats,
        "reset_peak_memory_stats": reset_peak_memory_stats,
        "set_per_process_memory_fraction": set_per_process_memory_fraction,
        "mem_get_info": lambda device=None: (CAPACITY - usage(device).allocated, CAPACITY),
        "get_allocator_backend": lambda: machine.allocator_backend,
        "empty_cache": lambda: None,
        "_snapshot": snapshot,
        "_record_memory_history": lambda *args, **kwargs: None,
    }


def _streams(library):
    def synchronize(device=None):
        mode, message = library.standin_get_sync_debug_mode(), "called a synchronizing CUDA operation"
        if mode == 2:
            raise RuntimeError(message)
        if mode == 1:
            warnings.warn(message, stacklevel=2)

    def set_sync_debug_mode(mode):
        library.standin_set_sync_debug_mode({"default": 0, "warn": 1, "error": 2}.get(mode, mode))

    class Event:
        """Work is done when its call returns, so an event has happened once it is recorded."""

        def __init__(self, *args, **kwargs):
            self.seconds = None

        def record(self, stream=None):
            self.seconds = time.perf_counter()

        def elapsed_time(self, end):
            return 1000 * (end.seconds - self.seconds)

        def wait(self, stream=None):
            pass

        def query(self):
            return True

        def synchronize(self):
            synchronize()

    class Stream:
        """All streams are the same one."""

        def __init__(self, device=None, priority=0):
            self.device = torch.device("cuda", index_of(device))

        def record_event(self, event=None):
            event = event or Event()
            event.record()
            return event

        def wait_event(self, event):
            pass

        def wait_stream(self, stream):
            pass

        def synchronize(self):
            synchronize()

    return {
        "Event": Event,
        "Stream": Stream,
        "current_stream": Stream,
        "default_stream": Stream,
        "stream": contextlib.nullcontext,
        "set_stream": lambda stream: None,
        "is_current_stream_capturing": lambda: False,
        "synchronize": synchronize,
        "set_sync_debug_mode": set_sync_debug_mode,
        "get_sync_debug_mode": lambda: library.standin_get_sync_debug_mode(),
    }


def _observe_out_of_memory(library):
    observers = []

    @ctypes.CFUNCTYPE(None)
    def notify():
        for observer in observers:
            observer(library.standin_get_device(), 0, 0, 0)

    library.notify = notify  # C++ keeps only the address
    library.standin_on_out_of_memory(notify)
    torch._C._cuda_attach_out_of_memory_observer = observers.append


def _let_storages_be_on_the_device():
    """deepcopy and torch.load make bare storages, and FSDP resizes them. The CPU build refuses both for "cuda"."""
    new, resize = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_

    def new_anywhere(cls, *args, **kwargs):
        if torch.device(kwargs.get("device") or "cpu").type != "cuda":
            return new(cls, *args, **kwargs)
        with torch._C._DisableTorchDispatch():
            return torch.empty(args or 0, dtype=torch.uint8, device=kwargs["device"]).untyped_storage()

    def resize_anywhere(storage, size):
        if storage.device.type != "cuda":
            return resize(storage, size)
        with torch._C._DisableTorchDispatch():
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            torch.ops.standin_cuda.resize_storage(whole, size)
        return storage

    torch.UntypedStorage.__new__ = staticmethod(new_anywhere)
    torch.UntypedStorage.resize_ = resize_anywhere
