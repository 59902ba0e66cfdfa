//! The .shard language and what every program means.
