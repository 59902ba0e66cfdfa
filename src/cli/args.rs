//! The command line's grammar.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, value_parser};
use shardcheck::{Fault, TargetKind};

const MAX_JOBS: i64 = 1024;
const EXIT_STATUS: &str = "Exit status: 0 nothing found; 1 a finding; 2 bad usage or a bad file; \
    3 the check could not be made.";

/// Finds leaks, wrong gradients and hangs in sharded training.
#[derive(Parser)]
#[command(version, after_help = EXIT_STATUS)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the bundled workloads under the leak checks, then random programs under every oracle
    Check(Check),
    /// Run given programs against the model, under every oracle
    Run {
        /// A program, a folder of programs, or the name of a bundled workload
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Run one loop under the census and the heap profiler, without comparing values
    Leak(Looping),
    /// Time one loop, without the model or the profiler
    Bench(Looping),
    /// List the faults that --inject takes
    Faults,
}

#[derive(Args)]
pub struct Check {
    /// Stop after this many random programs
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub cases: Option<u64>,
    /// Stop the random programs after this long, such as 90s or 1h30m [default: 10s without --cases]
    #[arg(long, value_parser = humantime::parse_duration)]
    pub time: Option<Duration>,
    /// Programs to check at once [default: the number of cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_JOBS))]
    pub jobs: Option<u16>,
    /// Skip the bundled workloads
    #[arg(long)]
    pub random_only: bool,
    /// Go on after a finding, and report one for each cause
    #[arg(long)]
    pub keep_going: bool,
}

#[derive(Args)]
pub struct Looping {
    /// A program with a loop, or the name of a bundled workload
    pub file: PathBuf,
    /// Replace the loop's count
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=i64::MAX as u64))]
    pub steps: Option<u64>,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// The runtime under test
    #[arg(long, global = true, value_enum, default_value_t)]
    pub target: TargetKind,
    /// Decides random programs, tensors without seed=, and the order in which ranks run
    #[arg(long, global = true, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Make the runtime commit a mistake; `shardcheck faults` lists them
    #[arg(long, global = true, value_name = "FAULT", value_parser = fault(), hide_possible_values = true)]
    pub inject: Option<Fault>,
    /// The folder for findings and profiles
    #[arg(long, global = true, value_name = "DIR", default_value = "shardcheck-out")]
    pub out: PathBuf,
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    pub json: bool,
}

fn fault() -> impl TypedValueParser<Value = Fault> {
    PossibleValuesParser::new(Fault::ALL.iter().map(|fault| fault.name()))
        .try_map(|name| name.parse())
}
