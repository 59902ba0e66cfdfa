//! What a rank holds, and the limits on it.

/// Limits on everything that a rank keeps for reuse.
///
/// ```
/// let mut limits = shardcheck_core::Limits::default();
/// limits.cache_entries = 64;
/// let launcher = shardcheck_core::Launcher::new(2).limits(limits);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Sharding decisions kept, least recently used first out. 1,024 by default.
    pub cache_entries: usize,
    /// Freed buffers kept. 4,096 by default.
    pub pool_buffers: usize,
    /// The total size of the freed buffers kept. 1 GiB by default.
    pub pool_bytes: usize,
    /// The total size of all buffers, in use or pooled. By default only the device limits it.
    pub memory_bytes: Option<usize>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { cache_entries: 1024, pool_buffers: 4096, pool_bytes: 1 << 30, memory_bytes: None }
    }
}

/// A count of everything that one rank holds. See [`Rank::census`](crate::Rank::census).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Census {
    /// Live specs. A spec is a mesh, a shape, a dtype and placements.
    pub specs: usize,
    /// References to those specs. Specs are shared, so some leaks show only here.
    pub spec_references: usize,
    /// Sharding decisions in the cache.
    pub cache_entries: usize,
    /// Live nodes of autograd graphs.
    pub autograd_nodes: usize,
    /// Device buffers that tensors or collectives use.
    pub buffers_in_use: usize,
    /// Their total size.
    pub bytes_in_use: usize,
    /// The largest that `bytes_in_use` has been since the rank started.
    pub peak_bytes_in_use: usize,
    /// Freed device buffers kept for reuse.
    pub buffers_pooled: usize,
    /// Their total size.
    pub bytes_pooled: usize,
    /// The device's events that the rank holds, besides the four that a GPU's uploads keep for good.
    pub events: usize,
    /// Collectives that were started and not yet waited for.
    pub pending_collectives: usize,
}
