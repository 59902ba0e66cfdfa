//! Reads from a stack snapshot what a rank is doing.

use std::fmt;

use super::status::{Collective, Frame, StackSnapshot};

const C10D: &str = "torch/distributed/distributed_c10d.py";
const FUNCTIONAL: &str = "torch/distributed/_functional_collectives.py";
const DDP: &str = "torch/nn/parallel/distributed.py";
const AUDIT_WAIT: &str = "_shardcheck/job/audit/peers.py";
/// The files in which `audit` runs collectives of its own.
const AUDIT_WORK: [&str; 2] =
    ["_shardcheck/job/audit/steps.py", "_shardcheck/job/audit/tape/reverse.py"];
/// The calls in which a host waits for its GPU.
const DEVICE_WAITS: [&str; 5] = [".item(", "synchronize(", ".cpu(", ".tolist(", ".to("];
/// The Python through which an op reaches its kernel.
const DISPATCHING: [&str; 2] = ["torch/_ops.py", "torch/_library/"];
const ENGINE: &str = "_engine_run_backward";
const MOST_SHOWN: usize = 5;

impl Frame {
    fn is_in(&self, path: &str) -> bool {
        self.filename.contains(path)
    }

    fn is_users(&self) -> bool {
        let libraries = ["-packages/", "/lib/python3", "_shardcheck/", "torch/"];
        !self.filename.starts_with("<frozen")
            && !libraries.iter().any(|library| self.is_in(library))
    }

    /// Whether the frame is a wrapper that only forwards a call.
    fn is_plumbing(&self) -> bool {
        let files = ["c10d_logger.py", "torch/nn/modules/module.py", "_shardcheck/"];
        files.iter().chain(&DISPATCHING).any(|file| self.is_in(file))
            || ["wrapper", "decorate_context", "__torch_function__"].contains(&&*self.name)
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.filename.rsplit("-packages/").next().unwrap_or_default();
        write!(f, "{file}:{}", self.line)
    }
}

impl StackSnapshot {
    fn any(&self, path: &str) -> bool {
        self.stack.iter().any(|frame| frame.is_in(path))
    }

    fn innermost(&self) -> Option<&Frame> {
        let passes_on = |frame: &&Frame| {
            DISPATCHING.iter().any(|file| frame.is_in(file)) || frame.name == "__torch_function__"
        };
        self.stack.iter().find(|frame| !passes_on(frame))
    }

    /// What the rank is doing, such as `loading data`, if it is known not to wait for other ranks.
    fn local_activity(&self) -> Option<&'static str> {
        let compilers =
            ["_dynamo/convert_frame.py", "_inductor/compile_fx.py", "_dynamo/output_graph.py"];
        if self.is_in_communication() {
            None
        } else if self.any("torch/utils/data/") {
            Some("loading data")
        } else if self.any("<frozen importlib") {
            Some("importing")
        } else if compilers.iter().any(|file| self.any(file)) {
            Some("compiling")
        } else {
            self.innermost()?.code.contains("sleep(").then_some("sleeping")
        }
    }

    fn is_in_communication(&self) -> bool {
        let Some(frame) = self.innermost() else { return false };
        let has_collective = self.holds_work || self.pending.is_some();
        let waits =
            frame.code.contains(".wait(") && (has_collective || frame.is_in("torch/distributed/"));
        [C10D, FUNCTIONAL, DDP].iter().any(|file| frame.is_in(file))
            || frame.name == ENGINE
            || frame.code.contains("wait_tensor")
            || waits
    }

    /// Whether the rank is in a call that only other ranks can end. Under NCCL the host runs ahead,
    /// and stops wherever it next needs a result from the GPU.
    pub fn is_blocked(&self) -> bool {
        let is_on_gpu = self.pending.as_ref().is_some_and(Collective::is_on_gpu);
        // By default CUDA spins while it waits. An idle host is more likely waiting for a file or a
        // server.
        let waits_for_gpu = !self.is_idle
            || self
                .innermost()
                .is_some_and(|frame| DEVICE_WAITS.iter().any(|call| frame.code.contains(call)));
        match self.is_in_communication() {
            true => self.is_idle || is_on_gpu,
            false => is_on_gpu && waits_for_gpu && self.local_activity().is_none(),
        }
    }

    /// Whether the rank is in the work that `audit` does after a backward or at a step.
    pub fn is_in_audit(&self) -> bool {
        AUDIT_WORK.iter().any(|file| self.any(file))
    }

    /// Whether `audit` is holding the rank at an optimizer step until all ranks arrive.
    pub fn waits_for_audit(&self) -> bool {
        self.stack.first().is_some_and(|frame| frame.is_in(AUDIT_WAIT) && frame.name == "wait_for")
    }

    /// The function of `torch.distributed` that was called, such as `all_reduce`.
    pub fn op(&self) -> Option<&str> {
        let calls = self.stack.iter().filter(|frame| !frame.is_plumbing());
        Some(&calls.take_while(|frame| frame.is_in(C10D)).last()?.name)
    }

    /// Names the collective after the layer that called it, such as FSDP, DDP or DTensor.
    fn collective(&self) -> String {
        let find = |path| self.stack.iter().rfind(|frame| frame.is_in(path));
        let fsdp = self.stack.iter().filter(|frame| frame.is_in("torch/distributed/fsdp/"));
        let fsdp = fsdp.map(|frame| frame.name.as_str()).find_map(|name| match name {
            _ if name.contains("all_gather") || name.contains("unshard") => Some("all-gather"),
            _ if name.contains("reduce") || name.contains("post_backward") => {
                Some("reduce-scatter")
            }
            _ => None,
        });
        let is_backward = self.innermost().is_some_and(|frame| frame.name == ENGINE);
        let pending = self.pending.as_ref().map(|pending| pending.op.as_str());
        if let Some(op) = pending.filter(|_| !self.is_in_communication()) {
            format!("{op}, and its host waits")
        } else if let Some(op) = fsdp {
            match self.module.as_deref() {
                None => format!("FSDP's {op}"),
                Some("") => format!("FSDP's {op} for the root module"),
                Some(module) => format!("FSDP's {op} for `{module}`"),
            }
        } else if is_backward {
            format!("the backward's {}", pending.unwrap_or("reduction of gradients"))
        } else if let Some(frame) = self.stack.first().filter(|frame| frame.is_in(DDP)) {
            format!("DDP's {}", frame.name.trim_start_matches('_'))
        } else if let Some(frame) = find("torch/distributed/tensor/_api.py") {
            format!("DTensor's {}", frame.name.trim_matches('_'))
        } else {
            self.op().or(pending).unwrap_or("a collective's wait").to_owned()
        }
    }

    /// The innermost line of the user's code, as in ` at train.py:15`.
    fn place(&self) -> String {
        let frame = self.stack.iter().find(|frame| frame.is_users()).or(self.stack.first());
        frame.map(|frame| format!(" at {frame}")).unwrap_or_default()
    }

    /// The collective and its line, as in `all_reduce at train.py:15`.
    pub fn collective_and_place(&self) -> String {
        self.collective() + &self.place()
    }

    /// What the rank is doing, as words that follow "is", such as `loading data at train.py:9`.
    pub fn activity(&self, is_still: bool) -> String {
        match self.local_activity() {
            _ if self.waits_for_audit() => format!("at the optimizer's step{}", self.place()),
            _ if is_still && self.is_blocked() => format!("in {}", self.collective_and_place()),
            Some(local_activity) => format!("{local_activity}{}", self.place()),
            None if is_still && self.is_idle => format!("waiting{}", self.place()),
            None => format!("running{}", self.place()),
        }
    }

    /// The innermost lines and the user's own, each after a line break.
    pub fn excerpt(&self) -> String {
        let frames = self.stack.iter().filter(|frame| !frame.is_plumbing()).enumerate();
        let shown = frames.filter(|(at, frame)| *at < 2 || frame.is_users()).take(MOST_SHOWN);
        shown.map(|(_, frame)| format!("\n  {frame} in {}", frame.name)).collect()
    }
}
