"""The host memory that this process may still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_ALL_GROUPS = Path("/sys/fs/cgroup")
# By a hierarchy's controller, which is nameless in version 2: the limit, the use, and the file cache within that use.
_NAMES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def free_memory() -> int:
    """Return the free bytes of the machine, or fewer if a job's or a container's control group has a limit."""
    return min([psutil.virtual_memory().available, *_room_in_groups()])


def _room_in_groups() -> Iterator[int]:
    """Yield the bytes left under each memory limit of this process's control groups.

    SLURM sets a job's limit on a group above the task's own, so each level counts.
    """
    if not _OWN_GROUPS.exists():
        return
    for line in _OWN_GROUPS.read_text().splitlines():
        _, controller, group_path = line.split(":", 2)
        if controller not in _NAMES:
            continue
        limit_file, use_file, cache_keys = _NAMES[controller]
        group = Path(group_path.lstrip("/"))
        for level in (group, *group.parents):
            folder = _ALL_GROUPS / controller / level
            with suppress(OSError, ValueError):  # this level has no limit
                limit = int((folder / limit_file).read_text())
                used = int((folder / use_file).read_text())
                counts = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                cache = sum(int(counts.get(key, 0)) for key in cache_keys)  # the kernel gives it up when asked
                yield max(limit - used + cache, 0)
