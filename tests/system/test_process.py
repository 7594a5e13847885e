import os
import sys

import pytest

from engine.system import process
from engine.threads import thread_count

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="control groups")
MB = 1 << 20


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out the files through which Linux tells a process its limits, on a machine of 64 cores."""

    def lay_out(membership, limits):
        for name, text in {"cgroup": membership, **{f"groups/{k}": v for k, v in limits.items()}}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(process, "_PROCESS", tmp_path)
    monkeypatch.setattr(process, "_CONTROL_GROUPS", tmp_path / "groups")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    process.memory_limit.cache_clear(), process._cpu_quota.cache_clear()
    yield lay_out
    process.memory_limit.cache_clear(), process._cpu_quota.cache_clear()


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": str(64 * MB), "cpu.max": "250000 100000"}),
        (
            "0::/pods/a:b",
            {
                "pods/memory.max": str(64 * MB),
                "pods/a:b/memory.max": "max",
                "pods/cpu.max": "800000 100000",
                "pods/a:b/cpu.max": "150000 50000",
            },
        ),
        (
            "5:memory:/docker/f00\n3:cpu,cpuacct:/docker/f00\n2:cpuset:/\n0::/",
            {
                "memory/memory.limit_in_bytes": str(64 * MB),
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_a_container_has_its_own_limits(machine, membership, limits):
    machine(membership, limits)
    assert (process.memory_limit(), process.cpu_count(), thread_count(None)) == (64 * MB, 3, 3)


@pytest.mark.parametrize(
    "limits",
    [
        None,
        {"memory.max": "max", "cpu.max": "max 100000"},
        {
            "memory/memory.limit_in_bytes": "9223372036854771712",
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_without_limits_the_machine_counts(machine, limits):
    if limits:
        machine("5:memory:/\n3:cpu:/\n0::/", limits)
    assert process.memory_limit() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert process.cpu_count() == 64


def test_device_bytes(machine, tmp_path):
    assert process.device_bytes() is None
    (tmp_path / "io").write_text("rchar: 5\nread_bytes: 8192\nwrite_bytes: 1\n")
    assert process.device_bytes() == 8192
