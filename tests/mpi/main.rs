//! One process per rank over a real MPI, on one host and across two. `ci/mpi` installs what it needs.

#[path = "../transport/collectives.rs"]
mod collectives;
mod job;
mod losses;
#[path = "../transport/mentions.rs"]
mod mentions;
#[path = "../transport/mistakes.rs"]
mod mistakes;
mod rounds;
mod verifier;
