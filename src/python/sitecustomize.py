"""`audit` and `watch` put this first on PYTHONPATH, so that every Python of the job runs it."""

import os
import sys


def start() -> None:
    # A launcher may pass the path on without the other variables.
    if sys.version_info >= (3, 9) and "SHARDCHECK_FOLDER" in os.environ:
        from _shardcheck.job import audit, hooks, lookout

        (audit if "SHARDCHECK_AUDIT_STEPS" in os.environ else hooks).install(lookout.Lookout())
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


start()
