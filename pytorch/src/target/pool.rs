//! The processes that all runs on one PyTorch share.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use shardcheck_verify::contract::Earlier;

use super::Torch;
use super::interpreter::Interpreter;
use super::message::MeshSpec;
use super::world::World;

/// Each idle rank keeps about 100 MB of its own.
const MAX_IDLE_RANKS: usize = 48;

#[derive(Default)]
pub struct Pool {
    /// The sets of ranks that are not in use, the least recently used first.
    idle: Mutex<Vec<UsedWorld>>,
    interpreter: OnceLock<Result<Arc<Interpreter>, String>>,
}

/// A set of ranks with the programs that it has run, which may still affect its caches.
pub struct UsedWorld {
    pub world: World,
    pub history: Vec<Earlier>,
    /// The one mesh that these ranks run, if it has flattened axes. PyTorch's caches confuse such a mesh
    /// with the same one unflattened, so no ranks may run both.
    flattened: Option<MeshSpec>,
}

impl UsedWorld {
    /// Ranks that have run nothing, for programs on this mesh.
    pub fn new(world: World, mesh: &MeshSpec) -> Self {
        Self { world, history: Vec::new(), flattened: if_flattened(mesh).cloned() }
    }
}

fn if_flattened(mesh: &MeshSpec) -> Option<&MeshSpec> {
    (!mesh.flattened.is_empty()).then_some(mesh)
}

impl Pool {
    pub fn interpreter(&self, torch: &Torch) -> Result<&Arc<Interpreter>, String> {
        let start = || Interpreter::start(torch).map(Arc::new);
        self.interpreter.get_or_init(start).as_ref().map_err(String::clone)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<UsedWorld>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take_idle(&self, mesh: &MeshSpec) -> Option<UsedWorld> {
        let mut idle = self.idle();
        let at = idle.iter().rposition(|used| {
            used.world.ranks() == mesh.ranks() && used.flattened.as_ref() == if_flattened(mesh)
        })?;
        Some(idle.remove(at))
    }

    pub fn put_idle(&self, used: UsedWorld, on_gpu: bool) {
        let mut idle = self.idle();
        idle.push(used);
        // Fewer ranks are kept on GPUs, where each holds a CUDA context.
        let most = if on_gpu { MAX_IDLE_RANKS / 4 } else { MAX_IDLE_RANKS };
        while idle.iter().map(|used| used.world.ranks()).sum::<usize>() > most {
            idle.remove(0);
        }
    }
}
