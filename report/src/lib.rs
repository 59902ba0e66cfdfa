//! What every shardcheck command shares: findings, verdicts, the judgement of growth, and the
//! report with its text, Markdown, HTML, JUnit and JSON formats.
//!
//! This crate knows no command. Each one defines its own [`Results`], and returns a [`Report`] of them.

#[cfg(not(unix))]
compile_error!("shardcheck needs Unix; shardcheck-core and shardcheck-model do not");

mod accounts;
pub mod base;
pub mod catalogue;
pub mod chart;
mod finding;
mod folder;
pub mod growth;
pub mod html;
mod junit;
mod key;
mod known;
pub mod markdown;
mod ownership;
mod report;
mod root;
mod text;
pub mod workload;

pub use accounts::PROJECTED_STEPS;
pub use finding::{ReportedFinding, Repro, SavedCase, SourceLine};
pub use folder::{
    REPORT_FILE, ReportError, require_replaceable, save_comparison, set_aside_comparison,
    set_aside_report,
};
pub use key::{Key, Kind};
pub use known::Known;
pub use report::{Elements, Phrase, Report, Results, Status};
pub use root::Root;
pub use workload::Workload;
