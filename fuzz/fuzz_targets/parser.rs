//! No text makes the parser or the validator panic, and printing then parsing is the identity.

#![no_main]

use shardcheck_model::Program;
use shardcheck_model::limits::MAX_FILE_BYTES;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(program) = Program::parse_bytes(bytes) {
        let text = program.to_string();
        // Derived ops and loops that are written out may make it longer than a file can be.
        if text.len() <= MAX_FILE_BYTES {
            assert_eq!(Program::parse(&text).as_ref(), Ok(&program));
        }
    }
    let _mistakes = Program::decode(bytes).map(|text| Program::mistakes(&text));
});
