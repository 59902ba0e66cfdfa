//! A minimal, complete DTensor and FSDP runtime.
