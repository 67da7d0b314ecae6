import pytest

from outlast._system import machine

V2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000",
    "sys/fs/cgroup/job/cpu.max": "50000 100000",
    "sys/fs/cgroup/job/memory.max": "1000000",
    "sys/fs/cgroup/job/memory.current": "900000",
    "sys/fs/cgroup/job/memory.stat": "anon 600000\ninactive_file 200000\nactive_file 100000",
}
# Inside a container the cgroup's own folder is mounted at the root.
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900000",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 5\ntotal_inactive_file 300000",
}
HIGH = V2 | {"sys/fs/cgroup/job/memory.max": "5000000", "sys/fs/cgroup/job/memory.high": "1000000"}


@pytest.mark.parametrize("files", [V1, V2, HIGH], ids=["v1", "v2", "high"])
def test_container_limits_count(project, files):
    for name, text in files.items():
        project.write(name, text)
    assert machine.usable_cpus(project.root) == 1
    assert machine.memory(project.root) == (1_000_000, 400_000)


def test_without_cgroups_the_host_counts(tmp_path):
    total, available = machine.memory(tmp_path)
    assert total >= available > 1_000_000
