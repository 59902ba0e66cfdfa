name: Rust
description: Updates the stable toolchain, and caches cargo's downloads and builds.

inputs:
  builds:
    description: The folders of cargo's builds, one a line.
    required: true

runs:
  using: composite
  steps:
    - id: toolchain
      shell: bash
      run: |
        rustup update --no-self-update stable
        echo "version=$(rustc --version | tr -c '[:alnum:].\n' -)" >>"$GITHUB_OUTPUT"
    # A checkout gives our own sources new times, so only the dependencies' builds are reused.
    - uses: actions/cache@v4
      with:
        path: |
          ~/.cargo/registry
          ${{ inputs.builds }}
        key: cargo-${{ github.job }}-${{ steps.toolchain.outputs.version }}-${{ hashFiles('Cargo.lock', 'fuzz/Cargo.lock') }}
        restore-keys: cargo-${{ github.job }}-${{ steps.toolchain.outputs.version }}-
