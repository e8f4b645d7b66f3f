"""A container's memory limit, from copies of the files that Linux shows."""

import psutil

from gausscore_server.memory_limit import memory


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_a_limit_above_the_process_binds_it_and_cached_files_count_as_available(tmp_path):
    files = {"proc/self/cgroup": "0::/pod/container"}
    for group, limit in (("pod", 1000), ("pod/container", "max")):
        files[f"sys/fs/cgroup/{group}/memory.max"] = limit
        files[f"sys/fs/cgroup/{group}/memory.current"] = 900
        files[f"sys/fs/cgroup/{group}/memory.stat"] = "anon 550\nshmem 50\nactive_file 100\ninactive_file 200"
    assert memory(lay_out(tmp_path, files)) == (1000, 400)


def test_under_cgroup_1_a_container_sees_its_own_group_as_the_root(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 2000,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 1500,
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
    }
    assert memory(lay_out(tmp_path, files)) == (2000, 800)


def test_without_control_groups_the_machine_is_the_limit(tmp_path):
    assert memory(tmp_path).total == psutil.virtual_memory().total
