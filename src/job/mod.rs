//! Someone else's command: starting it with the probe, and judging what the probe saw.

pub mod audit;
mod folder;
mod launch;
pub mod watch;
