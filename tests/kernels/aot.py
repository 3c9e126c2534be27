"""Compile Triton kernels for real GPUs on a machine that has none.

    def launches():                       # at the top level of a test module
        my_launcher(torch.empty(64, 4096))  # CPU tensors of real shapes and dtypes

    def test_no_spills():
        kernels = compile_launches(launches)
        assert kernels and not [k for k in kernels if k.spilled_bytes]

`launches` runs in a subprocess with the interpreter off, once for each architecture. Every
`kernel[grid](...)` in it goes through Triton's own specialisation, so it has the constants, warps and
divisibility hints of a real launch, and is compiled but not run: outputs stay unwritten.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import SimpleNamespace

ARCHITECTURES = (80, 90)
ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Compiled:
    name: str
    architecture: int
    warps: int
    registers: int
    spilled_bytes: int  # stack and local memory of one thread
    shared_bytes: int
    ptx: str = field(repr=False)


def compile_launches(launches, architectures=ARCHITECTURES):
    """One `Compiled` for each distinct kernel that `launches()` starts, on each architecture."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), *sys.path])
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        arguments = [launches.__module__, launches.__name__, report, *map(str, architectures)]
        command = [sys.executable, "-m", "tests.kernels.aot", *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return [Compiled(**row) for row in json.loads(report.read_text())]


def _compile(launches, architecture):
    import triton
    from triton.backends.compiler import GPUTarget

    # Triton keeps its compiled kernels by device, so each architecture poses as another device.
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels = {}
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel
        return kernel

    triton.JITFunction.run = compile_only
    try:
        launches()
    finally:
        triton.JITFunction.run = run
    return [_describe(kernel, architecture) for kernel in kernels.values()]


def _describe(kernel, architecture):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        report = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    usage = {name: int(count) for name, count in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}
    return Compiled(
        name=kernel.name,
        architecture=architecture,
        warps=kernel.metadata.num_warps,
        registers=usage["REG"],
        spilled_bytes=usage["STACK"] + usage["LOCAL"],
        shared_bytes=kernel.metadata.shared,
        ptx=kernel.asm["ptx"],
    )


if __name__ == "__main__":
    module, function, report, *architectures = sys.argv[1:]
    launches = getattr(importlib.import_module(module), function)
    rows = [asdict(kernel) for arch in architectures for kernel in _compile(launches, int(arch))]
    Path(report).write_text(json.dumps(rows))
