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
    /// The capacity of the sharding propagation cache, which is an LRU cache. 1,024 by default.
    pub cache_entries: usize,
    /// The number of freed buffers that the pool keeps. 65,536 by default.
    pub pool_buffers: usize,
    /// The total size of the freed buffers kept. 1 GiB by default.
    pub pool_bytes: usize,
    /// The total size of all buffers, in use or pooled. By default only the device limits it.
    pub memory_bytes: Option<usize>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { cache_entries: 1024, pool_buffers: 1 << 16, pool_bytes: 1 << 30, memory_bytes: None }
    }
}

/// A count of everything that one rank holds. See [`Rank::census`](crate::Rank::census).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Census {
    /// Live specs. A spec is a mesh, a shape, a dtype and placements.
    pub specs: usize,
    /// References to live specs. Specs are shared, so some leaks show only here.
    pub spec_references: usize,
    /// Entries in the sharding propagation cache.
    pub cache_entries: usize,
    /// Live nodes of autograd graphs.
    pub autograd_nodes: usize,
    /// Device buffers that tensors or collectives use.
    pub buffers_in_use: usize,
    /// The total size of the buffers in use.
    pub bytes_in_use: usize,
    /// The largest that `bytes_in_use` has been since the rank started.
    pub peak_bytes_in_use: usize,
    /// Freed device buffers kept for reuse.
    pub buffers_pooled: usize,
    /// The total size of the pooled buffers.
    pub bytes_pooled: usize,
    /// Live device events, not counting the four that a GPU's upload buffer always holds.
    pub events: usize,
    /// Collectives that were started and not yet waited for.
    pub pending_collectives: usize,
}
