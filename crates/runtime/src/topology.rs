//! The CPUs that this process may use, and how many threads suit them.

use std::collections::HashMap;
use std::path::Path;

use crate::cgroup::{self, read, read_number};

/// A core with less than this share of the best core's capacity is a slow one. Phones' middle cores are
/// well above it, and their little cores well below.
const FAST_CAPACITY: f64 = 0.6;

/// One thread for each fast physical core that affinity and the container's quota allow.
pub fn default_threads() -> usize {
    Topology::detect().default_threads()
}

/// A logical CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu {
    /// The system's number for it.
    pub id: usize,
    /// Its physical core, named by the lowest of the CPUs that share it.
    pub core: usize,
    /// Its NUMA node.
    pub node: usize,
    /// Whether it is a little or efficiency core.
    pub slow: bool,
}

/// The CPUs open to this process.
#[derive(Clone, Debug, PartialEq)]
pub struct Topology {
    /// The CPUs that the affinity mask allows.
    pub cpus: Vec<Cpu>,
    /// How many CPUs' worth of time the container allows, if it sets a limit.
    pub quota: Option<f64>,
}

impl Topology {
    /// This machine, as the calling thread sees it.
    pub fn detect() -> Self {
        let available = std::thread::available_parallelism().map_or(1, usize::from);
        let Some(mut topology) = Self::from_linux_files(Path::new("/")) else {
            let fast = performance_cores().unwrap_or(available);
            let cpus = (0..available).map(|id| Cpu { id, core: id, node: 0, slow: id >= fast }).collect();
            return Self { cpus, quota: None };
        };
        // The standard library also finds control groups that are mounted in unusual places.
        if topology.quota.is_none() && available < topology.cpus.len() {
            topology.quota = Some(available as f64);
        }
        topology
    }

    /// Reads Linux's `proc` and `sys` trees under `root`. `None` if they list no CPU.
    pub fn from_linux_files(root: &Path) -> Option<Self> {
        let system = root.join("sys/devices/system");
        let status = read(&root.join("proc/thread-self/status"))?;
        let mut ids = parse_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)?;
        if let Some(online) = read_list(&system.join("cpu/online")) {
            ids.retain(|id| online.contains(id));
        }
        let mut nodes = HashMap::new();
        for node in read_list(&system.join("node/online")).unwrap_or_default() {
            let cpus = read_list(&system.join(format!("node/node{node}/cpulist"))).unwrap_or_default();
            nodes.extend(cpus.into_iter().map(|id| (id, node)));
        }
        let file = |id: usize, name: &str| system.join(format!("cpu/cpu{id}/{name}"));
        let capacities: Vec<_> = ids.iter().map(|&id| read_number(&file(id, "cpu_capacity"))).collect();
        let best = capacities.iter().flatten().copied().fold(0.0, f64::max);
        let intel_efficiency = read_list(&root.join("sys/devices/cpu_atom/cpus")).unwrap_or_default();
        let describe = |(&id, capacity): (&usize, Option<f64>)| Cpu {
            id,
            core: read_list(&file(id, "topology/thread_siblings_list")).map_or(id, |siblings| siblings[0]),
            node: nodes.get(&id).copied().unwrap_or(0),
            slow: intel_efficiency.contains(&id) || capacity.is_some_and(|own| own < FAST_CAPACITY * best),
        };
        let cpus: Vec<_> = ids.iter().zip(capacities).map(describe).collect();
        (!cpus.is_empty()).then(|| Self { cpus, quota: cgroup::cpu_quota(root) })
    }

    /// One thread for each physical core of the fastest kind present, within the quota.
    ///
    /// The quota is rounded down: a thread that overdraws it gets the whole process suspended.
    pub fn default_threads(&self) -> usize {
        let all_slow = self.cpus.iter().all(|cpu| cpu.slow);
        let cores = distinct(self.cpus.iter().filter(|cpu| all_slow || !cpu.slow).map(|cpu| cpu.core));
        self.quota.map_or(cores, |quota| cores.min(quota as usize)).max(1)
    }

    /// The number of NUMA nodes that the CPUs belong to.
    pub fn nodes(&self) -> usize {
        distinct(self.cpus.iter().map(|cpu| cpu.node))
    }

    /// The bytes in all of the CPUs' caches beyond the first level, where Linux lists them.
    pub fn cache_bytes(&self) -> Option<u64> {
        self.cache_bytes_under(Path::new("/"))
    }

    /// [`Self::cache_bytes`] from the `sys` tree under `root`.
    pub fn cache_bytes_under(&self, root: &Path) -> Option<u64> {
        let mut caches = HashMap::new();
        for cpu in &self.cpus {
            let folders = std::fs::read_dir(root.join(format!("sys/devices/system/cpu/cpu{}/cache", cpu.id)));
            caches.extend(folders.ok()?.flatten().filter_map(|folder| {
                let file = |name| folder.path().join(name);
                let level = read_number(&file("level")).filter(|&level| level > 1.0)? as u8;
                let kibibytes: u64 = read(&file("size"))?.trim().strip_suffix('K')?.parse().ok()?;
                Some(((level, read_list(&file("shared_cpu_list"))?), kibibytes << 10))
            }));
        }
        (!caches.is_empty()).then(|| caches.values().sum())
    }

    /// A CPU for each of `threads` workers.
    ///
    /// Fast cores go first, then slow ones, then second hardware threads, evenly over the nodes.
    /// Neighbouring workers share a node, since they own neighbouring pieces and steal from each other first.
    pub fn placement(&self, threads: usize) -> Vec<usize> {
        let (mut on_core, mut on_node) = (HashMap::new(), HashMap::new());
        let mut cpus = self.cpus.clone();
        cpus.sort_by_cached_key(|cpu| {
            let sibling = *on_core.entry(cpu.core).and_modify(|seen| *seen += 1).or_insert(0);
            let turn =
                on_node.entry((sibling, cpu.slow, cpu.node)).and_modify(|seen| *seen += 1).or_insert(0);
            (sibling, cpu.slow, *turn)
        });
        let mut chosen: Vec<_> = cpus.iter().cycle().take(threads).collect();
        chosen.sort_by_key(|cpu| cpu.node);
        chosen.iter().map(|cpu| cpu.id).collect()
    }
}

/// The physical cores of the fastest kind.
#[cfg(target_vendor = "apple")]
#[allow(unsafe_code, reason = "a system call")]
fn performance_cores() -> Option<usize> {
    [c"hw.perflevel0.physicalcpu", c"hw.physicalcpu"].into_iter().find_map(|name| {
        let (mut cores, mut size): (libc::c_int, _) = (0, size_of::<libc::c_int>());
        // SAFETY: the name ends in a zero, and the call writes at most `size` bytes to `cores`.
        let status = unsafe {
            libc::sysctlbyname(name.as_ptr(), (&raw mut cores).cast(), &mut size, std::ptr::null_mut(), 0)
        };
        (status == 0 && cores > 0).then_some(cores as usize)
    })
}

#[cfg(not(target_vendor = "apple"))]
fn performance_cores() -> Option<usize> {
    None
}

fn distinct(values: impl Iterator<Item = usize>) -> usize {
    values.collect::<std::collections::HashSet<_>>().len()
}

fn read_list(path: &Path) -> Option<Vec<usize>> {
    parse_list(&read(path)?)
}

/// Parses the kernel's `0-3,8` notation. A list that parses is never empty.
fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut ids = Vec::new();
    for part in text.trim().split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        ids.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    (!ids.is_empty()).then_some(ids)
}
