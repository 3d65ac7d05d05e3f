use ridge_runtime::Topology;

/// The topology of a mock Linux machine.
fn machine(allowed: &str, files: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> Topology {
    let root = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, format!("{text}\n")).unwrap();
    };
    write("proc/thread-self/status", &format!("Name:\tridge\nCpus_allowed_list:\t{allowed}"));
    files.into_iter().for_each(|(name, text)| write(name.as_ref(), text.as_ref()));
    Topology::from_linux_files(root.path()).unwrap()
}

fn per_cpu(name: &str, values: &[impl ToString]) -> Vec<(String, String)> {
    let path = |cpu| format!("sys/devices/system/cpu/cpu{cpu}/{name}");
    values.iter().enumerate().map(|(cpu, value)| (path(cpu), value.to_string())).collect()
}

#[test]
fn the_default_obeys_affinity_and_skips_offline_cpus() {
    for (allowed, threads) in [("0", 1), ("0-2,5", 4), ("0-255", 8)] {
        assert_eq!(machine(allowed, [("sys/devices/system/cpu/online", "0-7")]).default_threads(), threads);
    }
}

#[test]
fn the_default_obeys_a_version_2_quota() {
    let cases = [("150000 100000", 1), ("400000 100000", 4), ("5000 100000", 1), ("max 100000", 8), ("?", 8)];
    for (limit, threads) in cases {
        let files = [("proc/self/cgroup", "0::/"), ("sys/fs/cgroup/cpu.max", limit)];
        assert_eq!(machine("0-7", files).default_threads(), threads, "{limit}");
    }
}

#[test]
fn the_tightest_ancestor_sets_the_quota() {
    let files = [
        ("proc/self/cgroup", "0::/pods/pod/app"),
        ("sys/fs/cgroup/pods/cpu.max", "max 100000"),
        ("sys/fs/cgroup/pods/pod/cpu.max", "150000 50000"),
        ("sys/fs/cgroup/pods/pod/app/cpu.max", "600000 100000"),
    ];
    assert_eq!(machine("0-7", files).default_threads(), 3);
}

#[test]
fn the_default_obeys_a_version_1_quota() {
    for (quota, threads) in [("250000", 2), ("-1", 8)] {
        let files = [
            ("proc/self/cgroup", "5:cpuset:/docker/1f\n4:cpu,cpuacct:/docker/1f\n0::/"),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", quota),
            ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"),
        ];
        assert_eq!(machine("0-7", files).default_threads(), threads);
    }
}

#[test]
fn little_cores_are_left_out_unless_they_are_all_there_is() {
    let board = per_cpu("cpu_capacity", &[414, 414, 414, 414, 1024, 1024, 1024, 1024]);
    assert_eq!(machine("0-7", board.clone()).default_threads(), 4);
    assert_eq!(machine("0-7", board.clone()).placement(5), [4, 5, 6, 7, 0]);
    assert_eq!(machine("0-2", board).default_threads(), 3);
    let phone = per_cpu("cpu_capacity", &[280, 280, 280, 855, 855, 855, 855, 1024]);
    assert_eq!(machine("0-7", phone).default_threads(), 5);
}

#[test]
fn siblings_count_once_and_efficiency_cores_not_at_all() {
    let mut hybrid = per_cpu("topology/thread_siblings_list", &["0-1", "0-1", "2-3", "2-3", "4", "5", "6"]);
    hybrid.push(("sys/devices/cpu_atom/cpus".into(), "4-6".into()));
    assert_eq!(machine("0-6", hybrid.clone()).default_threads(), 2);
    assert_eq!(machine("0-6", hybrid.clone()).placement(8), [0, 2, 4, 5, 6, 1, 3, 0]);
    assert_eq!(machine("1,3", hybrid.clone()).default_threads(), 2);
    assert_eq!(machine("4-6", hybrid).default_threads(), 3);
}

#[test]
fn workers_spread_over_nodes_with_neighbours_together() {
    let files = [
        ("sys/devices/system/node/online", "0-1"),
        ("sys/devices/system/node/node0/cpulist", "0-3"),
        ("sys/devices/system/node/node1/cpulist", "4-7"),
    ];
    let server = machine("0-7", files);
    assert_eq!((server.nodes(), server.placement(4)), (2, vec![0, 1, 4, 5]));
}

#[test]
fn a_shared_cache_counts_once() {
    let root = tempfile::tempdir().unwrap();
    for cpu in 0..4 {
        let (own, pair) = (cpu.to_string(), ["0-1", "2-3"][cpu / 2]);
        for (level, size, shared) in [(1, "48K", &*own), (2, "1024K", &*own), (3, "32768K", pair)] {
            let folder = root.path().join(format!("sys/devices/system/cpu/cpu{cpu}/cache/index{level}"));
            std::fs::create_dir_all(&folder).unwrap();
            for (name, text) in [("level", &*level.to_string()), ("size", size), ("shared_cpu_list", shared)]
            {
                std::fs::write(folder.join(name), format!("{text}\n")).unwrap();
            }
        }
    }
    for (allowed, mebibytes) in [("0", Some(33)), ("0-1", Some(34)), ("0-3", Some(68)), ("4", None)] {
        let found = machine(allowed, per_cpu("none", &[0])).cache_bytes_under(root.path());
        assert_eq!(found, mebibytes.map(|size| size << 20), "{allowed}");
    }
}
