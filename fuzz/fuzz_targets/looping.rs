//! Loops, against the model and under the boundedness checks.

#![no_main]

use shardcheck::generate::Kind;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| shardcheck_fuzz::verify(Kind::Looping, bytes));
