//! Connects libFuzzer's bytes to the generator and the verifier.

#![cfg(feature = "runtime")]

pub mod checkpoint;

use std::cell::RefCell;

use libfuzzer_sys::Corpus;
use shardcheck::campaign::Harness;
use shardcheck::generate::Kind;

#[global_allocator]
static ALLOCATOR: shardcheck::Allocator = shardcheck::Allocator;

thread_local! {
    static HARNESS: RefCell<Harness> =
        RefCell::new(Harness::from_env().reuse_heap_blocks(!cfg!(feature = "sanitizer")));
}

/// Runs the program of this kind that the bytes stand for, under every oracle.
pub fn verify(kind: Kind, bytes: &[u8]) -> Corpus {
    let passed = HARNESS.with_borrow_mut(|harness| harness.check(kind, bytes));
    if passed { Corpus::Keep } else { Corpus::Reject }
}
