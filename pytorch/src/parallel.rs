//! Shares a list of inputs among threads.

use std::sync::{Mutex, PoisonError};

use shardcheck_report::base::interrupt::Interrupt;

use crate::ops::runner::Halt;

/// Works through the items on `jobs` threads. Each thread calls `worker` once, for a function
/// that says whether an item could be compared. Gives the number of those that could.
pub fn in_parallel<T, W: FnMut(T) -> Result<bool, Halt>>(
    jobs: usize,
    interrupt: &Interrupt,
    items: impl Iterator<Item = T> + Send,
    worker: impl Fn() -> W + Sync,
) -> (u64, Option<Halt>) {
    let shared = Mutex::new((items, 0, None));
    let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
    let next = || {
        let (items, _, halt) = &mut *lock();
        *halt = interrupt.is_raised().then(|| "interrupted".to_owned()).or(halt.take());
        halt.is_none().then(|| items.next()).flatten()
    };
    let job = || {
        let mut work = worker();
        while let Some(item) = next() {
            match work(item) {
                Ok(was_compared) => lock().1 += u64::from(was_compared),
                Err(halt) => lock().2 = Some(halt),
            }
        }
    };
    std::thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        (1..jobs).for_each(|_| _ = std::thread::Builder::new().spawn_scoped(scope, job));
        job();
    });
    let (_, count, halt) = shared.into_inner().unwrap_or_else(PoisonError::into_inner);
    (count, halt)
}
