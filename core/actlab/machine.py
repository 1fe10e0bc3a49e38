"""Finds out how much memory this process may still take."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUPS = Path("/sys/fs/cgroup")  # where Linux keeps the limits of containers and batch jobs
OWN_CGROUPS = Path("/proc/self/cgroup")  # lists this process's groups, as "id:controller:path"


class CgroupNames(NamedTuple):
    """Where one version of Linux's control groups keeps its figures, all of them in bytes."""

    limit_file: str
    usage_file: str
    reclaimable_entry: str  # in memory.stat: cached files, which count as used but can be freed


# The key is the controller that OWN_CGROUPS names, which is empty in version 2.
FILES = {
    "": CgroupNames("memory.max", "memory.current", "inactive_file"),
    "memory": CgroupNames("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def shared_memory_left() -> int:
    """Return the bytes left for this process and its helpers together, in any container too."""
    tightest = min([psutil.virtual_memory().available, *_bytes_left_in_cgroups()])
    return max(tightest, 0)


def memory_left() -> int:
    """Return the bytes left for this process alone, also within `ulimit -v` and `ulimit -d`."""
    bytes_left = [shared_memory_left()]
    process = psutil.Process()
    if hasattr(process, "rlimit"):  # Not every system has these limits.
        usage = process.memory_info()
        for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            soft_limit, _ = process.rlimit(resource)
            if soft_limit != psutil.RLIM_INFINITY:
                bytes_left.append(soft_limit - used)
    return max(min(bytes_left), 0)


def _bytes_left_in_cgroups() -> list[int]:
    """List what is left under each limit of this process's groups, and of the groups above them."""
    if not OWN_CGROUPS.exists():
        return []
    bytes_left = []
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in FILES:
            continue
        innermost = Path(path.lstrip("/"))
        for group in (innermost, *innermost.parents):
            # A group may not be visible from here, or may give its limit as "max".
            with suppress(OSError, ValueError, KeyError):
                bytes_left.append(_bytes_left_in(CGROUPS / controller / group, FILES[controller]))
    return bytes_left


def _bytes_left_in(group_folder: Path, names: CgroupNames) -> int:
    limit = int((group_folder / names.limit_file).read_text())
    used = int((group_folder / names.usage_file).read_text())
    stat_lines = (group_folder / "memory.stat").read_text().splitlines()
    statistics = dict(line.split() for line in stat_lines)
    return limit - used + int(statistics[names.reclaimable_entry])
