//! From a file's bytes to text.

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
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0xff, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0xff, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => utf8(bytes)?,
    };
    Ok(normalize(&text))
}

fn normalize(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

fn utf8(bytes: &[u8]) -> Result<String> {
    match bytes.utf8_chunks().next() {
        None => Ok(String::new()),
        Some(chunk) if chunk.invalid().is_empty() => Ok(chunk.valid().to_owned()),
        Some(chunk) => Err(invalid_after(chunk.valid(), "UTF-8")),
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, rest) = bytes.as_chunks();
    let mut text = String::new();
    for character in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(character.map_err(|_| invalid_after(&text, "UTF-16"))?);
    }
    if rest.is_empty() { Ok(text) } else { Err(invalid_after(&text, "UTF-16")) }
}

fn invalid_after(valid: &str, encoding: &str) -> Diagnostic {
    let valid = normalize(valid);
    let line = valid.split('\n').count() as u32;
    let column = valid.chars().rev().take_while(|&character| character != '\n').count() as u32 + 1;
    problem!(Syntax, "the file is not valid {encoding}").at(Position { line, column })
}
