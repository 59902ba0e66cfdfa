"""Starts the probe in one Python process of the job. Only small modules may be imported here."""

from __future__ import annotations

import os

from . import audit, folder, graphs, guard, hooks, ranks, resume, threads
from .stall_monitor import StallMonitor


def start() -> None:
    # With `--keep-running`, the Pythons that start after the audited steps are left alone.
    if folder.has(folder.AUDITED):
        return
    with guard.guarded("starting the probe"):
        threads.protect_forks()
        monitor = StallMonitor()
        ranks.follow_process_groups(monitor.write)
        graphs.follow_captures()
        if "SHARDCHECK_AUDIT_STEPS" in os.environ:
            audit.install(monitor)
        elif "SHARDCHECK_RESUME_RUN" in os.environ:
            resume.install(monitor)
        else:
            hooks.install(monitor)
        # Poll quickly only if the command may end the job. Otherwise it asks about saves only after
        # a failure, and can wait.
        may_end = bool(os.environ.get("SHARDCHECK_MAY_END"))
        threads.repeat(lambda: report_saves(monitor), 0.1 if may_end else 1, in_forks=may_end)


def report_saves(monitor: StallMonitor) -> None:
    if folder.has(folder.ENDING):
        from . import ending, saves

        if folder.has(folder.HELD):
            # Ctrl-C during the wait for a save reaches the launchers and the workers too.
            ending.ignore_signals()
        saves.report(monitor.first_threads, monitor.held_thread)
