//! The command that compares two reports.

use std::io;
use std::path::Path;

use shardcheck::report::{Comparison, Report, ReportError, Status};

use super::args::Compare;
use super::console;

/// Gives the verdict, and whether the page could be printed.
pub fn compare(
    compare: &Compare,
    out: Option<&Path>,
    json: bool,
) -> Result<(Status, io::Result<()>), ReportError> {
    let (base, head) = (Report::open(&compare.base)?, Report::open(&compare.head)?);
    let comparison = Comparison::new(&base, &head, compare.max_peak_rise);
    out.map(|out| comparison.save(out)).transpose()?;
    let printed = if json { console::print_json(&comparison) } else { console::print(&comparison) };
    Ok((comparison.verdict, printed))
}
