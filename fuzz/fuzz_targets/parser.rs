//! No text makes the parser or the validator panic, and printing then parsing is the identity.

#![no_main]

use shardcheck_model::Program;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(program) = Program::parse_bytes(bytes) {
        assert_eq!(Program::parse(&program.to_string()).as_ref(), Ok(&program));
        let _verdict = program.validate();
    }
});
