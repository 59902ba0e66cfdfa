//! Generates and shrinks programs, and counts what they cover.

pub mod arguments;
pub mod coverage;
pub(crate) mod features;
pub mod generate;
pub mod shrink;
pub mod strategy;

use shardcheck_model::Program;

/// A file with this comment on a line of its own is run with [`Settings::ill_shaped`](crate::Settings).
pub const ILL_SHAPED_MARK: &str = "# shardcheck: ill-shaped";

/// The text of a program's file, with [`ILL_SHAPED_MARK`] if it needs that.
pub fn file_text(program: &Program, ill_shaped: bool) -> String {
    if ill_shaped { format!("{program}{ILL_SHAPED_MARK}\n") } else { program.to_string() }
}
