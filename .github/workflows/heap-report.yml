# It runs the pull request's code, so it may write nothing. heap-comment.yml posts what it leaves.
name: Heap report

on:
  pull_request:
    # An edit of the description may accept a rise.
    types: [opened, synchronize, reopened, edited]

permissions:
  contents: read

concurrency:
  group: heap-report-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compare:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          # The checkout is the merge, and its first parent is the base.
          fetch-depth: 2
          persist-credentials: false
      - uses: ./.github/actions/rust
        with:
          builds: target/heap-report/build
      - name: ci/heap-report
        env:
          DESCRIPTION: ${{ github.event.pull_request.body }}
        run: |
          arguments=()
          [[ ! -d own-workloads ]] || arguments+=(own-workloads)
          mapfile -t -O "${#arguments[@]}" arguments < <(
            sed -nE 's|^Accept peak rise: *([[:alnum:]/._-]+=[0-9.]+)%?[[:space:]]*$|--max-peak-rise=\1|p' <<<"$DESCRIPTION"
          )
          ci/heap-report HEAD^1 "${arguments[@]}" >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: heap-report
          path: shardcheck-out/heap-report
          overwrite: true
