//! Connects libFuzzer's bytes to the generator and the verifier.

use std::cell::RefCell;

use arbitrary::Unstructured;
use shardcheck::{Options, Verifier, generate};

#[global_allocator]
static ALLOCATOR: shardcheck::Allocator = shardcheck::Allocator;

thread_local! {
    static VERIFIER: RefCell<Verifier> = RefCell::new(Verifier::new(options()));
}

/// `SHARDCHECK_INJECT=FAULT` shows that a target can fail.
fn options() -> Options {
    let mut options = Options::default();
    options.ill_shaped = true;
    options.fault = std::env::var("SHARDCHECK_INJECT")
        .ok()
        .map(|name| name.parse().unwrap_or_else(|error| panic!("SHARDCHECK_INJECT: {error}")));
    options
}

/// Runs the program of this kind that the bytes stand for, under every oracle.
///
/// # Panics
/// On a finding, with the shrunk program. That is how libFuzzer learns of it.
pub fn verify(kind: generate::Kind, bytes: &[u8]) {
    let mut bytes = Unstructured::new(bytes);
    let seed = u64::from(bytes.arbitrary::<u16>().unwrap_or(0));
    let mut options = generate::Options::default();
    options.kind = Some(kind);
    let program = options.program(&mut bytes);
    VERIFIER.with_borrow_mut(|verifier| {
        verifier.set_seed(seed);
        if let Some(finding) = verifier.verify(&program).finding() {
            let case = verifier.shrink(&program, finding);
            panic!("{}\nwith --seed {}:\n{}", case.finding, case.seed, case.program);
        }
    });
}
