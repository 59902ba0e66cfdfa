# shellcheck shell=bash
# What the scripts beside it share. Source it from the root of the checkout. Programs that are not on
# the path are installed under target/tools.

tools=$PWD/target/tools
export PATH=$PATH:$tools/bin

# cargo_tool CRATE VERSION. These only start other programs, so they are built for a quick install.
cargo_tool() {
    command -v "$1" >/dev/null ||
        CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_DEBUG=false \
            cargo install --quiet --locked --root "$tools" "$1" --version "$2"
}

debian_package() {
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$1" >/dev/null
}

# conda_environment NAME PACKAGE... gives $tools/NAME.
conda_environment() {
    [[ -d $tools/$1/bin ]] || micromamba create -q -y -p "$tools/$1" -c conda-forge "${@:2}" >&2
}

# python_environment NAME REQUIREMENTS gives $tools/NAME.
python_environment() {
    [[ -x $tools/$1/bin/pip ]] || python3 -m venv "$tools/$1"
    "$tools/$1/bin/pip" install --quiet --disable-pip-version-check -r "$2"
}

# Prints the id of a git tree of the working tree as it is, and leaves the user's index alone.
working_tree() {
    local index=$PWD/target/working-tree.index
    mkdir -p target
    cp "$(git rev-parse --git-path index)" "$index"
    GIT_INDEX_FILE=$index git add --all && GIT_INDEX_FILE=$index git write-tree
}

# export_tree TREE FOLDER writes only the files that differ, so cargo rebuilds only what changed.
export_tree() {
    mkdir -p "$2"
    GIT_INDEX_FILE=$2.index git --work-tree="$2" read-tree --reset -u "$1"
}

# Builds the unit tests of shardcheck-core, and prints the path of their binary.
core_tests() {
    cargo test --locked --lib --no-run --message-format json-render-diagnostics |
        grep -o '"executable":"[^"]*/shardcheck_core-[^"]*"' | cut -d'"' -f4
}

install_mpi() { conda_environment mpi 'openmpi=5' libclang; }

# Lets cargo build the feature `mpi`, and puts mpirun on the path. MPICC names an MPI of your own.
use_mpi() {
    [[ -z ${MPICC:-} ]] || return 0
    install_mpi
    export MPICC=$tools/mpi/bin/mpicc OMPI_CC=cc LIBCLANG_PATH=$tools/mpi/lib
    export PATH=$tools/mpi/bin:$PATH LD_LIBRARY_PATH=$tools/mpi/lib
    # This libclang comes without the compiler's own headers.
    BINDGEN_EXTRA_CLANG_ARGS=-I$(cc -print-file-name=include)
    export BINDGEN_EXTRA_CLANG_ARGS
}

# Puts MPICH in the place of the Open MPI that `use_mpi` has chosen, whose libclang it still needs.
use_mpich() {
    conda_environment mpich 'mpich=4'
    export MPICC=$tools/mpich/bin/mpicc MPICH_CC=cc
    export PATH=$tools/mpich/bin:$PATH LD_LIBRARY_PATH=$tools/mpich/lib:$LD_LIBRARY_PATH
}

# Sets PYTHON, SHARDCHECK and `torchrun` for two ranks, unless the caller has named the first two.
use_trainers() {
    if [[ -z ${PYTHON:-} ]]; then
        python_environment torch-2.16 tests/jobs/requirements.txt
        PYTHON=$tools/torch-2.16/bin/python
    fi
    if [[ -z ${SHARDCHECK:-} ]]; then
        cargo build --locked --quiet --release
        SHARDCHECK=${CARGO_TARGET_DIR:-target}/release/shardcheck
    fi
    export GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
    # shellcheck disable=SC2034
    torchrun=("$PYTHON" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2)
}
