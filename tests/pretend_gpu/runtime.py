"""`torch.cuda` for the pretend device, and putting it all in place. Work is done as soon as it is queued."""

import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
from triton.runtime.interpreter import GridExecutor

from tests.pretend_gpu.device import Device
from tests.pretend_gpu.graph import Graph
from tests.pretend_gpu.launches import Ops, triton_launcher
from tests.pretend_gpu.placement import Placement

MEMORY = 1 << 30
H100 = SimpleNamespace(
    name="pretend GPU",
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_block_optin=227 * 1024,
    total_memory=MEMORY,
)


def _giving(value):
    return lambda *args, **kwargs: value


def _cuda(device):
    class Event:
        __init__ = record = wait = _giving(None)
        query = _giving(True)

        def synchronize(self):
            device.sync("synchronize")

    class Stream(Event):
        wait_stream = wait_event = __enter__ = __exit__ = _giving(None)

        def record_event(self, event=None):
            return event or Event()

    class CUDAGraph(Graph):
        def __init__(self):
            super().__init__(device)

    class Current(nullcontext):
        __init__ = _giving(None)
        enter_result = None

    def set_sync_debug_mode(mode):
        device.sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)

    return {
        "Event": Event,
        "Stream": Stream,
        "device": Current,
        "stream": Current,
        "current_stream": _giving(Stream()),
        "default_stream": _giving(Stream()),
        "current_device": _giving(0),
        "set_device": _giving(None),
        "synchronize": lambda *args: device.sync("synchronize"),
        "CUDAGraph": CUDAGraph,
        "graph": Graph.capture,
        "graph_pool_handle": _giving((0, 1)),
        "is_current_stream_capturing": lambda: device.thread.capturing is not None,
        "get_sync_debug_mode": lambda: device.sync_debug_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "get_device_properties": _giving(H100),
        "get_device_capability": _giving((H100.major, H100.minor)),
        "get_device_name": _giving(H100.name),
        "is_bf16_supported": _giving(True),
        "mem_get_info": _giving((MEMORY, MEMORY)),
        "memory_reserved": _giving(0),
        "memory_allocated": _giving(0),
    }


@contextmanager
def pretending():
    """Provide the pretend device until the block ends. Triton's interpreter must be on."""
    import torch._dynamo  # When imported, it keeps references to what it finds in torch.cuda.

    device, start = Device(), threading.Thread.start

    def start_on_device(thread):  # torch's modes belong to one thread.
        run = thread.run

        def run_on_device():
            with Placement(device), Ops(device):
                run()

        thread.run = run_on_device
        start(thread)

    with pytest.MonkeyPatch.context() as patch, Placement(device), Ops(device):
        for name, value in _cuda(device).items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(torch.Tensor, "record_stream", _giving(None))
        patch.setattr(GridExecutor, "__call__", triton_launcher(device))
        patch.setattr(threading.Thread, "start", start_on_device)
        try:
            yield device
        finally:
            device.present = False  # Threads that are still alive must stop using the device.
