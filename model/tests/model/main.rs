//! The model's tests.

mod shipped;
