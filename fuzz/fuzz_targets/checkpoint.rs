//! No damage to a checkpoint makes the loader panic, or load other values than were saved.

#![no_main]

libfuzzer_sys::fuzz_target!(|case: shardcheck_fuzz::checkpoint::Case| case.check());
