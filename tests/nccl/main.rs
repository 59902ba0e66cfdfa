//! One process per rank, on loopback, with the emulated device and a stand-in for NCCL. No GPU and no
//! NCCL take part.

mod arrival;
mod collectives;
mod failures;
mod job;
mod launchers;
mod verifier;
