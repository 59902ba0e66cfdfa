//! Someone else's command: starting it with a probe in each of its Pythons, and judging what those see.

pub mod audit;
mod folder;
mod hang;
mod launch;
mod processes;
pub mod watch;
mod words;
