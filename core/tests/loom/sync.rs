//! The runtime's `sync` module, made of loom's primitives. `LOOM_REMOVE` takes the `lock` or the
//! `notification` out of it, so that a canary can show that every scenario depends on both.

use std::ops::{Deref, DerefMut};
use std::sync::{LazyLock, LockResult};

use loom::cell::{MutPtr, UnsafeCell};
pub use loom::sync::atomic::AtomicU64;
pub use loom::thread::yield_now;

/// Polling would only multiply the schedules.
pub const POLLS_BEFORE_SLEEP: usize = 0;
pub const REMOVE_VARIABLE: &str = "LOOM_REMOVE";

static REMOVED: LazyLock<String> =
    LazyLock::new(|| std::env::var(REMOVE_VARIABLE).unwrap_or_default());

pub struct Mutex<T> {
    lock: loom::sync::Mutex<()>,
    data: UnsafeCell<T>,
}

pub struct MutexGuard<'a, T> {
    // Fields drop in order, so the access ends before the lock is released.
    access: MutPtr<T>,
    held: Option<loom::sync::MutexGuard<'a, ()>>,
    mutex: &'a Mutex<T>,
}

impl<T> Mutex<T> {
    pub fn new(data: T) -> Self {
        Self { lock: loom::sync::Mutex::new(()), data: UnsafeCell::new(data) }
    }

    pub fn lock(&self) -> LockResult<MutexGuard<'_, T>> {
        let held = (*REMOVED != "lock").then(|| self.lock.lock().unwrap());
        Ok(MutexGuard { access: self.data.get_mut(), held, mutex: self })
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: loom fails the test before it hands out a second access.
        unsafe { self.access.deref() }
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { self.access.deref() }
    }
}

pub struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub fn new() -> Self {
        Self(loom::sync::Condvar::new())
    }

    pub fn notify_all(&self) {
        if *REMOVED != "notification" {
            self.0.notify_all();
        }
    }

    pub fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> LockResult<MutexGuard<'a, T>> {
        let MutexGuard { access, held, mutex } = guard;
        drop(access);
        let held = held.map(|held| self.0.wait(held).unwrap());
        if held.is_none() {
            yield_now();
        }
        Ok(MutexGuard { access: mutex.data.get_mut(), held, mutex })
    }
}
