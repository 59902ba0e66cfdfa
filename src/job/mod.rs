//! Someone else's command: starting it with the probe, and judging what the probe saw.

mod launch;
pub mod watch;
