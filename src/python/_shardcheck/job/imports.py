"""Acting when a module has been imported, without importing it."""

from __future__ import annotations

import sys
from typing import Any, Callable


class AfterImport:
    """A finder that finds nothing itself, and calls a function once a module has been run."""

    def __init__(self, waiting: dict[str, Callable[[Any], None]]) -> None:
        self.waiting = waiting

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        if spec:
            run = spec.loader.exec_module

            def run_and_patch(module: Any) -> None:
                run(module)
                if module.__name__ in self.waiting:
                    self.waiting.pop(module.__name__)(module)

            spec.loader.exec_module = run_and_patch
        return spec


def after_import(waiting: dict[str, Callable[[Any], None]]) -> None:
    """Calls each function with the module of that name, now if it is there already."""
    for name in [name for name in waiting if name in sys.modules]:
        waiting.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, AfterImport(waiting))
