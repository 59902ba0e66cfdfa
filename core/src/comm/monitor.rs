//! The only way in which a rank blocks, whether it is a thread or a coroutine.

use std::sync::PoisonError;
use std::sync::atomic::Ordering;

use super::sync::{AtomicU64, Condvar, Mutex, MutexGuard, POLLS_BEFORE_SLEEP, yield_now};

/// How a rank lets the others run.
#[derive(Clone, Copy)]
pub(crate) enum Waiter<'a> {
    Thread,
    /// Suspends the rank until the scheduler picks it again. The function gets the count of
    /// wake-ups so far: until that count changes, the rank cannot go on.
    Coroutine(&'a dyn Fn(u64)),
}

/// State behind a lock, with a way to wait for it to change.
pub(crate) struct Monitor<T> {
    /// The state, and the number of threads asleep on `changed`.
    locked: Mutex<(T, usize)>,
    changed: Condvar,
    /// Only a hint for polling; the lock orders every access to the state.
    wake_ups: AtomicU64,
}

impl<T> Monitor<T> {
    pub fn new(state: T) -> Self {
        Self {
            locked: Mutex::new((state, 0)),
            changed: Condvar::new(),
            wake_ups: AtomicU64::new(0),
        }
    }

    fn lock(&self) -> MutexGuard<'_, (T, usize)> {
        self.locked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and wakes all who wait if `change` says that one of them may go on.
    pub fn update(&self, change: impl FnOnce(&mut T) -> bool) {
        drop(self.changed_by(change));
    }

    fn changed_by(&self, change: impl FnOnce(&mut T) -> bool) -> MutexGuard<'_, (T, usize)> {
        let mut guard = self.lock();
        if change(&mut guard.0) {
            self.wake_ups.store(self.wake_ups.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
            if guard.1 > 0 {
                self.changed.notify_all();
            }
        }
        guard
    }

    /// As [`update`](Self::update), and then blocks until `ready` gives a result. Changes that `ready`
    /// makes do not wake other ranks.
    pub fn update_and_wait<R>(
        &self,
        waiter: Waiter<'_>,
        change: impl FnOnce(&mut T) -> bool,
        mut ready: impl FnMut(&mut T) -> Option<R>,
    ) -> R {
        let mut polls = 0..POLLS_BEFORE_SLEEP;
        let mut guard = self.changed_by(change);
        loop {
            if let Some(result) = ready(&mut guard.0) {
                return result;
            }
            if matches!(waiter, Waiter::Thread) && polls.is_empty() {
                guard.1 += 1;
                guard = self.changed.wait(guard).unwrap_or_else(PoisonError::into_inner);
                guard.1 -= 1;
                continue;
            }
            let seen = self.wake_ups.load(Ordering::Relaxed);
            drop(guard);
            match waiter {
                Waiter::Coroutine(suspend) => suspend(seen),
                Waiter::Thread => {
                    while self.wake_ups.load(Ordering::Relaxed) == seen && polls.next().is_some() {
                        yield_now();
                    }
                }
            }
            guard = self.lock();
        }
    }
}
