"""How much memory this process may still take, and a clear error when it runs out."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from selfcond.errors import SelfcondError

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Each key is a controller's name in MEMBERSHIP, which is empty in cgroup v2. Each value holds the file of the
# limit, the file of the usage, and the prefix of the lines in memory.stat that include child groups.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
# On a CPU, torch reports a failed allocation as a plain RuntimeError, as Python does for a thread's stack.
NO_MEMORY = re.compile(r"(allocate|not enough|out of) memory|bad_alloc|can't start new thread")


def free_memory(device: torch.device | str = "cpu") -> int:
    """Return the bytes that can be allocated on `device`. On the host, the process's limits count too."""
    device = torch.device(device)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return max(0, min([psutil.virtual_memory().available, *_under_rlimits(), *_under_cgroups()]))


@contextmanager
def enough_memory(
    what: str, fix: str = "free some memory, raise its limit, or use less input"
) -> Iterator[None]:
    """Turn a failed allocation in the block into "not enough memory for `what`; `fix`"."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        known = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (known or getattr(error, "errno", 0) == errno.ENOMEM or NO_MEMORY.search(str(error).lower())):
            raise
        raise SelfcondError(f"not enough memory for {what}; {fix}") from error


def _under_rlimits() -> Iterator[int]:
    if psutil.LINUX:  # Other systems have no such limits, or do not enforce them.
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


def _under_cgroups() -> Iterator[int]:
    """Yield the free bytes in this process's control group and each above it. Cached files count as free."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_file, use_file, prefix = CGROUP_FILES[controller]
        group = Path(name.lstrip("/"))
        for folder in (CGROUPS / controller / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError):  # A container may hide this level, or its limit may be "max".
                if (limit := int((folder / limit_file).read_text())) < 1 << 60:
                    stat = (folder / "memory.stat").read_text()
                    cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)$", stat, re.MULTILINE)
                    yield limit - int((folder / use_file).read_text()) + sum(map(int, cached))
