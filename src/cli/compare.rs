//! The command that compares the heap figures of two reports.

use shardcheck_verify::results::{Comparison, Report};

use super::args::Compare;
use super::console;
use super::context::{Context, exit_status};
use super::refusal::Refusal;

impl Context {
    pub fn compare(&self, compare: &Compare, saves: bool) -> Result<u8, Refusal> {
        let (base, head) = (Report::open(&compare.base)?, Report::open(&compare.head)?);
        let comparison = Comparison::new(&base, &head, &compare.max_peak_rise);
        saves.then(|| comparison.save(&self.out)).transpose()?;
        let printed =
            if self.json { console::print_json(&comparison) } else { console::print(&comparison) };
        Ok(exit_status(comparison.verdict, printed))
    }
}
