"""How much memory this process may still take."""

from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By a line's controller in /proc/self/cgroup: the limit, the use, and the part that can be freed.
FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def shared_memory_left() -> int:
    """For this process and its helpers together, on the computer or in its container."""
    left = [psutil.virtual_memory().available]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents) if controller in FILES else ():
            with suppress(OSError, ValueError, KeyError):  # not visible from here, or "max"
                folder, (limit, used, cache) = CGROUPS / controller / group, FILES[controller]
                free = int((folder / limit).read_text()) - int((folder / used).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                left.append(free + int(stats[cache]))
    return max(min(left), 0)


def memory_left() -> int:
    """Also within `ulimit -v` and `ulimit -d`, where the system has them."""
    left, process = [shared_memory_left()], psutil.Process()
    if hasattr(process, "rlimit"):
        used = process.memory_info()
        for kind, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                left.append(limit - size)
    return max(min(left), 0)
