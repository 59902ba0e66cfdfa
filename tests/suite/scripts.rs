//! The scripts of the heap report's two workflows, with stand-ins for `cargo` and `gh`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use crate::desk::{Desk, expect_status};

const GH: &str = r#"case "$*" in *pulls*) echo 7 ;; *body=@-*) cat >posted ;; esac"#;
const REPORT: &str = "shardcheck-out/heap-report/comment.md";

/// A repository with the scripts, in which nothing builds.
fn repository() -> Desk {
    let desk = Desk::new();
    fs::create_dir(desk.path("ci")).unwrap();
    for script in ["ci/heap-report", "ci/heap-comment", "ci/tools.sh"] {
        symlink(format!("{}/{script}", env!("CARGO_MANIFEST_DIR")), desk.path(script)).unwrap();
    }
    for (name, body) in [("cargo", "exit 101"), ("gh", GH)] {
        fs::write(desk.path(name), format!("#!/bin/sh\n{body}\n")).unwrap();
        fs::set_permissions(desk.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let commit = "git -c user.name=test -c user.email=test@example.invalid commit -qm base";
    shell(&desk, &format!("git init -q . && git add ci && {commit}"), 0);
    desk
}

#[track_caller]
fn shell(desk: &Desk, line: &str, status: i32) -> String {
    let line =
        format!("PATH=$PWD:$PATH GIT_CONFIG_GLOBAL=/dev/null; export GIT_CONFIG_GLOBAL; {line}");
    let output = Command::new("sh").args(["-c", &line]).current_dir(desk.path("")).output();
    expect_status(output.unwrap(), status).0
}

#[test]
fn a_heap_report_that_could_not_be_made_is_posted_as_such() {
    let desk = repository();
    let comment = format!("ci/heap-comment {REPORT} abc123");
    shell(&desk, &comment, 0);
    assert!(desk.read("posted").contains("The heap was not compared."));

    assert_eq!(shell(&desk, "ci/heap-report HEAD", 3), desk.read(REPORT));
    shell(&desk, &comment, 0);
    assert!(desk.read("posted").contains("the base could not be built"));

    shell(&desk, &format!("rm posted && ln -sf /etc/hostname {REPORT} && {comment}"), 2);
    assert!(!desk.path("posted").exists());
}
