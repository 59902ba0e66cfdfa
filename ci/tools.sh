# shellcheck shell=bash
# Installs the programs that the scripts beside it need, under target/tools, unless they are on the
# path. Source it from the root of the checkout.

tools=$PWD/target/tools
export PATH=$PATH:$tools/bin

# cargo_tool CRATE VERSION. These only start other programs, so they are built for a quick install.
cargo_tool() {
    command -v "$1" >/dev/null ||
        CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_DEBUG=false \
            cargo install --quiet --locked --root "$tools" "$1" --version "$2"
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
