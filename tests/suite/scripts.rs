//! The scripts of the heap report's two workflows, with stand-ins for `cargo` and `gh`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use crate::scratch::{Scratch, expect_status};

const GH: &str = r#"case "$*" in *pulls*) echo 7 ;; *body=@-*) cat >posted ;; esac"#;
const REPORT: &str = "shardcheck-out/heap-report/comment.md";

/// A repository with the scripts, in which nothing builds.
fn repository() -> Scratch {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("ci")).unwrap();
    for script in ["ci/heap-report", "ci/heap-comment", "ci/tools.sh"] {
        symlink(format!("{}/{script}", env!("CARGO_MANIFEST_DIR")), scratch.path(script)).unwrap();
    }
    for (name, body) in [("cargo", "exit 101"), ("gh", GH)] {
        fs::write(scratch.path(name), format!("#!/bin/sh\n{body}\n")).unwrap();
        fs::set_permissions(scratch.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let commit = "git -c user.name=test -c user.email=test@example.invalid commit -qm base";
    shell(&scratch, &format!("git init -q . && git add ci && {commit}"), 0);
    scratch
}

#[track_caller]
fn shell(scratch: &Scratch, line: &str, status: i32) -> String {
    let line =
        format!("PATH=$PWD:$PATH GIT_CONFIG_GLOBAL=/dev/null; export GIT_CONFIG_GLOBAL; {line}");
    let output = Command::new("sh").args(["-c", &line]).current_dir(scratch.path("")).output();
    expect_status(output.unwrap(), status).0
}

#[test]
fn a_heap_report_that_could_not_be_made_is_posted_as_such() {
    let scratch = repository();
    let comment = format!("ci/heap-comment {REPORT} abc123");
    shell(&scratch, &comment, 0);
    assert!(scratch.read("posted").contains("The heap was not compared."));

    assert_eq!(shell(&scratch, "ci/heap-report HEAD", 3), scratch.read(REPORT));
    shell(&scratch, &comment, 0);
    assert!(scratch.read("posted").contains("the base could not be built"));

    shell(&scratch, &format!("rm posted && ln -sf /etc/hostname {REPORT} && {comment}"), 2);
    assert!(!scratch.path("posted").exists());
}
