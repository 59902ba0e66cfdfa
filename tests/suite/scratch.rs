//! Runs the command in a folder of its own.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// The fault `mean-by-local-size` spoils its last line.
pub const UNEVEN_MEAN: &str =
    "mesh(dp=2)\nx = tensor([1.0, 2.0, 6.0], at=[Shard(0)])\nw = neg(x)\ny = mean(x)\n";

/// A folder to work in.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn with(name: &str, program: &str) -> Self {
        let scratch = Self::new();
        fs::write(scratch.0.path().join(name), program).unwrap();
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// `line` is split as a shell would split it.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shardcheck"));
        command.args(shlex::split(line).unwrap()).current_dir(self.0.path());
        command
    }

    /// Standard output and standard error.
    #[track_caller]
    pub fn run(&self, line: &str, status: i32) -> (String, String) {
        expect_status(self.command(line).output().unwrap(), status)
    }

    /// Runs a finding's replay line, which must find the same cause again.
    #[track_caller]
    pub fn assert_replays(&self, finding: &Value) {
        let line = finding["replay"].as_str().unwrap().strip_prefix("shardcheck ").unwrap();
        let (out, _) = self.run(&format!("--json --out replayed {line}"), 1);
        let report: Value = serde_json::from_str(&out).unwrap();
        assert_eq!(report["findings"][0]["cause"], finding["cause"], "{line}");
    }

    #[track_caller]
    pub fn json(&self, line: &str, status: i32) -> Value {
        serde_json::from_str(&self.run(&format!("{line} --json"), status).0).unwrap()
    }
}

#[track_caller]
pub fn expect_status(output: Output, status: i32) -> (String, String) {
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{out}{err}");
    assert!(!err.contains("panicked") && !out.contains('\x1b'), "{out}{err}");
    (out, err)
}
