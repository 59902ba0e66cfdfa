//! Turns a case into a finding of a report, with the command that shows it again, and back.

use std::path::Path;

use shardcheck_model::Program;
use shardcheck_report::base::text::shell_word;
use shardcheck_report::{ReportedFinding, SavedCase};

use super::{Case, Finding};
use crate::Settings;
use crate::program::file_text;

const PROGRAM_FILE: &str = "program.shard";

/// The command that shows a finding again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replay {
    /// `shardcheck run`
    Run,
    /// `shardcheck leak`
    Leak,
    /// `shardcheck bench`
    Bench,
}

impl Case {
    /// The finding for a report, which [`ReportedFinding::save`] will put into a folder of its own under `out`.
    /// `command` replays it, with `flags` that choose the target and start with a space.
    pub fn filed(&self, command: &str, replay: Replay, flags: &str, out: &Path) -> ReportedFinding {
        let Self { program, finding, seed, ill_shaped, repro, .. } = self;
        let text = file_text(program, *ill_shaped);
        let printed = Program::parse(&text).ok();
        let line = finding
            .statement
            .zip(printed.as_ref())
            .and_then(|(index, printed)| Some(printed.statements().nth(index)?.position.line));
        let path = ReportedFinding::free_path(out, &finding.cause, PROGRAM_FILE, text.as_bytes());
        let verb = match replay {
            Replay::Run => "run",
            Replay::Leak => "leak",
            Replay::Bench => "bench",
        };
        let seed = if *seed == 0 { String::new() } else { format!(" --seed {seed}") };
        let replay = format!("{command} {verb} {}{seed}{flags}", shell_word(&path));
        let case = SavedCase {
            program: text,
            statements: program.statements().count(),
            line,
            operands: finding.operands.clone(),
            repro: repro.clone(),
            ..SavedCase::default()
        };
        let filed = ReportedFinding::new(
            finding.key.clone(),
            &finding.message,
            &finding.notes,
            path,
            replay,
        );
        ReportedFinding { step: finding.step, case: Some(case), ..filed }
    }

    /// The case of a finding in an earlier report, for [`Search::recall`](crate::Search::recall).
    pub fn recalled(filed: &ReportedFinding) -> Option<Self> {
        let (saved, mut lines) = (filed.case.as_ref()?, filed.message.lines().map(str::to_owned));
        let mut finding = *Finding::new(filed.kind, lines.next()?);
        (finding.notes, finding.operands) = (lines.collect(), saved.operands.clone());
        finding.key = filed.key.clone();
        let case = Self::new(Program::parse(&saved.program).ok()?, finding, &Settings::default());
        Some(Self { repro: saved.repro.clone(), ..case })
    }
}
