//! Finds leaks, wrong gradients and hangs in sharded training.
