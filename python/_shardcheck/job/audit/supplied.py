"""Builds the unsharded model that `--twin` names."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
import types

import torch

from . import Unsupported, describe


def build(specification: str, job_model: torch.nn.Module) -> torch.nn.Module | None:
    """Calls the function that `--twin` names. Only the shapes of its parameters are kept."""
    module_name, _, function_name = specification.partition(":")
    try:
        function = getattr(imported(module_name), function_name)
        parameters = inspect.signature(function).parameters.values()
        takes_model = any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
        twin = function(job_model) if takes_model else function()
    except Exception as error:
        raise Unsupported(describe(error, f"--twin {specification}")) from error
    if twin is not None and not isinstance(twin, torch.nn.Module):
        raise Unsupported(f"--twin {specification} returned a {type(twin).__name__}, not a module")
    theirs = {id(each) for each in job_model.parameters()}
    for parameter in twin.parameters() if twin is not None else ():
        if id(parameter) not in theirs:
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)
    return twin


def imported(name: str) -> types.ModuleType:
    """Imports a module, but reuses `__main__` for the job's script, which must not run again."""
    main = sys.modules["__main__"]
    script = os.path.splitext(os.path.basename(getattr(main, "__file__", "")))[0]
    if name in (script, getattr(main.__spec__, "name", None)):
        return main
    sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(os.getcwd())
