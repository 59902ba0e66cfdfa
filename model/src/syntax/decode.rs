//! From a file's bytes to text.

use encoding_rs::{DecoderResult, UTF_8, UTF_16BE, UTF_16LE};

use crate::diagnostic::{Diagnostic, Position, Result, problem};
use crate::limits::MAX_FILE_BYTES;

pub(super) fn text(bytes: &[u8]) -> Result<String> {
    if bytes.len() > MAX_FILE_BYTES {
        let start = Position { line: 1, column: 1 };
        return Err(
            problem!(Limit, "the file is over the limit of {MAX_FILE_BYTES} bytes").at(start)
        );
    }
    // A program starts with an ASCII character, so UTF-16 without a mark shows by its zero byte.
    let (encoding, name) = match bytes {
        [0xff, 0xfe, ..] | [1..=0xff, 0, ..] => (UTF_16LE, "UTF-16"),
        [0xfe, 0xff, ..] | [0, 1..=0xff, ..] => (UTF_16BE, "UTF-16"),
        _ => (UTF_8, "UTF-8"),
    };
    let mut decoder = encoding.new_decoder_without_bom_handling();
    let room = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(room.expect("the size of the file is limited"));
    let (outcome, _) = decoder.decode_to_string_without_replacement(bytes, &mut text, true);
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    if outcome == DecoderResult::InputEmpty { Ok(text) } else { Err(invalid_after(&text, name)) }
}

fn invalid_after(valid: &str, encoding: &str) -> Diagnostic {
    let line = valid.split('\n').count() as u32;
    let column = valid.chars().rev().take_while(|&character| character != '\n').count() as u32 + 1;
    problem!(Syntax, "the file is not valid {encoding}").at(Position { line, column })
}
