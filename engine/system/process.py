"""What this process may use, what it has read, and what happens when it forks."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_PROCESS = Path("/proc/self")
_CONTROL_GROUPS = Path("/sys/fs/cgroup")


@cache
def memory_limit() -> int:
    """Bytes of memory: the machine's, or the container's if that is less."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.virtual_memory().total)
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def cpu_count() -> int:
    """The cores that this process may use, or its container's share of them if that is less."""
    # joblib knows this too, but takes longer to import than a query takes to answer.
    cores = os.process_cpu_count() or 1
    return min(cores, _cpu_quota() or cores)


def device_bytes() -> int | None:
    """Bytes that this process has caused to be read from disks, if the system tells."""
    with suppress(OSError):
        for line in (_PROCESS / "io").read_bytes().splitlines():
            if line.startswith(b"read_bytes:"):
                return int(line.split()[1])
    return None


def at_fork(
    *,
    before: Callable[[], object] | None = None,
    after_in_parent: Callable[[], object] | None = None,
    after_in_child: Callable[[], object] | None = None,
) -> None:
    """Have these called around every fork. Windows never forks."""
    if sys.platform != "win32":
        hooks = {"before": before, "after_in_parent": after_in_parent, "after_in_child": after_in_child}
        os.register_at_fork(**{moment: hook for moment, hook in hooks.items() if hook})


@cache
def _cpu_quota() -> int | None:
    shares = []
    for group in _control_groups("cpu"):
        for quota_and_period in (
            _numbers(group / "cpu.max"),
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us"),
        ):
            if len(quota_and_period) == 2:
                shares.append(math.ceil(quota_and_period[0] / quota_and_period[1]))
    return min(shares, default=None)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's Linux control group and of all above it, since each may set a limit.

    A container may know its group by the host's name, and see it as the root. Then only the root exists.
    """
    try:
        lines = os.fsdecode((_PROCESS / "cgroup").read_bytes()).splitlines()
    except FileNotFoundError, PermissionError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        # Version 2 has one tree and names no controller. Version 1 has a tree for each.
        if not controllers or controller in controllers.split(","):
            root, group = _CONTROL_GROUPS / (controller if controllers else ""), Path(name.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """The limits in a control group's file. "max" and -1 stand for none, and are left out."""
    try:
        return [int(word) for word in path.read_bytes().split() if word.isdigit()]
    except FileNotFoundError, PermissionError:
        return []
