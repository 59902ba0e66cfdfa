//! Chains of redistributions and their gradients, against the model.

#![no_main]

use libfuzzer_sys::{Corpus, fuzz_target};
use shardcheck::generate::Kind;

fuzz_target!(|bytes: &[u8]| -> Corpus { shardcheck_fuzz::verify(Kind::Redistribution, bytes) });
