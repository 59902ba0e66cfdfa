name: Campaign

on:
  schedule:
    - cron: "17 22 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: campaign

jobs:
  shard:
    runs-on: ubuntu-24.04
    # A hosted job ends after six hours.
    timeout-minutes: 355
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/rust
        with:
          builds: |
            target/release
            target/fuzz-none
            target/tools/bin
      - name: Use ASan on one shard
        if: matrix.shard == 1
        run: rustup toolchain install --profile minimal nightly
      # The last merged folder has the corpus, and the findings that this campaign is compared with.
      - uses: actions/cache/restore@v4
        with:
          path: shardcheck-campaign
          key: campaign-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: campaign-
      - run: ci/campaign --time 5h --known ci/known-findings --shard "$SHARD"
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.shard }}
          path: shardcheck-campaign
          overwrite: true
          retention-days: 3

  merge:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./.github/actions/rust
        with:
          builds: target/release
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: shards
      - run: ci/campaign merge shards/* --known ci/known-findings
      - if: ${{ !cancelled() }}
        run: cat shardcheck-campaign/report.md >>"$GITHUB_STEP_SUMMARY"
      # A cache entry cannot be replaced, so each run has its own key.
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: shardcheck-campaign
          key: campaign-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: campaign
          path: shardcheck-campaign
          overwrite: true
