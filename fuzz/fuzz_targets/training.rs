//! Nets under FSDP, HSDP and tensor parallelism, against the model.

#![no_main]

use shardcheck::generate::Kind;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| shardcheck_fuzz::verify(Kind::Training, bytes));
