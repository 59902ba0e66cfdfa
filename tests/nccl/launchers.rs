//! The verifier under other people's launchers.

use std::ffi::OsString;
use std::process::Command;

use crate::job::{Ended, Job};
use crate::verifier::{SHARDCHECK, report};

fn tool(variable: &str) -> OsString {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set"))
}

fn check(launcher: &mut Command) -> &mut Command {
    launcher.args([SHARDCHECK, "check", "--random-only", "--cases", "20", "--json"]);
    launcher.args(["--target", "cuda-emulation"])
}

fn assert_passed(ended: &Ended) {
    assert_eq!(ended.status, Some(0), "{}", ended.stderr);
    let report = report(ended);
    assert!(report["verdict"] == "pass" && report["programs"] == 20, "{report}");
}

/// torchrun's store takes the port before the job's own.
fn torchrun(job: &Job, machines: usize, machine: usize) -> Command {
    let mut torchrun = job.command(tool("TORCH_PYTHON"));
    torchrun.args(["-m", "torch.distributed.run", "--no-python", "--master-addr=127.0.0.1"]);
    torchrun.arg(format!("--master-port={}", job.port - 1));
    torchrun.args([format!("--nnodes={machines}"), format!("--node-rank={machine}")]);
    torchrun.arg(format!("--nproc-per-node={}", job.world_size / machines));
    torchrun
}

#[test]
#[ignore = "needs PyTorch in TORCH_PYTHON; ci/launchers runs it"]
fn torchrun_starts_a_check() {
    let job = Job::new(4);
    assert_passed(&job.start(check(&mut torchrun(&job, 1, 0))).wait());
}

#[test]
#[ignore = "needs PyTorch in TORCH_PYTHON; ci/launchers runs it"]
fn two_torchruns_act_as_two_machines() {
    let job = Job::new(4);
    let machines = [0, 1].map(|machine| job.start(check(&mut torchrun(&job, 2, machine))));
    let [first, second] = machines.map(|machine| machine.wait());
    assert_passed(&first);
    assert_eq!((second.status, &*second.stdout), (Some(0), ""), "{}", second.stderr);
}

#[test]
#[ignore = "needs Open MPI in MPIRUN; ci/launchers runs it"]
fn mpirun_starts_a_check() {
    let job = Job::new(3);
    let mut mpirun = job.command(tool("MPIRUN"));
    mpirun.env("SHARDCHECK_PORT", job.port.to_string());
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "3"]);
    assert_passed(&job.start(check(&mut mpirun)).wait());
}
