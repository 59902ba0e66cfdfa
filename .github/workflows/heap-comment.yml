# A fork's token cannot comment, so this does. It runs only the default branch's code.
name: Heap comment

on:
  workflow_run:
    workflows: [Heap report]
    types: [completed]

permissions: {}

jobs:
  comment:
    if: >-
      github.event.workflow_run.event == 'pull_request' &&
      contains(fromJSON('["success", "failure"]'), github.event.workflow_run.conclusion)
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      actions: read
      contents: read
      pull-requests: write
    concurrency: heap-comment-${{ github.event.workflow_run.head_sha }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          sparse-checkout: ci
      - uses: actions/download-artifact@v4
        # A run that ended early has no artifact, and the comment then says so.
        continue-on-error: true
        with:
          name: heap-report
          # Outside the checkout, so that it cannot replace the script.
          path: ${{ runner.temp }}/heap-report
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - run: ci/heap-comment "$RUNNER_TEMP/heap-report/comment.md" "$HEAD_SHA"
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          HEAD_SHA: ${{ github.event.workflow_run.head_sha }}
