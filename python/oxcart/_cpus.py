"""Counts the CPUs that this process may use.

The build runs this file as a script, so it imports nothing of the package.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cpu_count(root: Path = Path("/")) -> int:
    """The cores of its affinity, or its control groups' lowest quota if that is less."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    for group in _control_groups(root):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError):
                quota, period = " ".join((group / name).read_text() for name in names).split()
                if quota.isdecimal():  # With none, it is "max" or -1.
                    yield int(quota) / int(period)


def _control_groups(root: Path) -> Iterator[Path]:
    """Every level, since a container may see its own group as the root, whatever the path says."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # Version 2 names none.
                own = Path(path.lstrip("/"))
                for level in own, *own.parents:
                    yield root / "sys/fs/cgroup" / controllers / level


if __name__ == "__main__":
    print(cpu_count())
