//! Checks a user's own PyTorch job: [`audit`] for its numbers, [`watch`] for leaks and hangs, and
//! [`resume`] for its checkpoints.
//!
//! All start the job with a *probe*, a Python package that each of the job's Python processes
//! loads. The probe only measures, and writes records to a folder. The report is made from that
//! folder alone.

use std::time::Duration;

pub mod audit;
mod claim;
mod command;
mod ending;
mod finding;
mod folder;
mod hang;
mod kill;
mod launch;
mod obstacles;
mod processes;
pub mod resume;
mod run;
mod saves;
mod settings;
mod sketch;
mod supervise;
pub mod watch;
mod words;

pub use claim::require_no_running_job;

pub use supervise::{JobError, Reported};

/// The default of `--save-timeout`.
pub const DEFAULT_SAVE_TIMEOUT: Duration = Duration::from_secs(600);
/// The default of `--stall`.
pub const DEFAULT_STALL: Duration = Duration::from_secs(60);

/// ` --stall SECONDS` for a replay line, or nothing if `--stall` has its default.
fn stall_flag(seconds: f64) -> String {
    let is_default = seconds == DEFAULT_STALL.as_secs_f64() || seconds == 0.0;
    if is_default { String::new() } else { format!(" --stall {seconds}") }
}
