//! The two runtimes that are built in, each as a [`Target`](crate::contract::Target).

pub mod native;
pub mod torch;
