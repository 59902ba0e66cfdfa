"""Sees the job save and load through `torch.save`, distributed checkpoints and safetensors."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import torch

from .. import guard
from ..imports import after_import
from .files import Files, files_under

DCP = "torch.distributed.checkpoint"
DEEPEST = 6


def follow(files: Files, on_save: Callable[[Any, Any], None]) -> None:
    """Calls `on_save` with what is saved, and with the path if there is one."""

    def before(owners: list[Any], name: str, listener: Callable[[list[Any], Any], None]) -> None:
        signature = inspect.signature(getattr(owners[0], name))

        def notify(*arguments: Any, **keywords: Any) -> None:
            # A wrong call or a missing file is left for the function itself to report.
            with contextlib.suppress(TypeError, OSError):
                given = signature.bind(*arguments, **keywords).arguments
                listener(list(given.values()), given)

        patched = guard.surround(owners[0], name, notify)
        for owner in owners[1:]:
            guard.patch(owner, name, patched)

    def save_file(values: list[Any], _: Any) -> None:
        is_path = isinstance(values[1], (str, os.PathLike))
        if is_path:
            files.before_write(os.path.realpath(values[1]), "overwrite", files.is_training)
        on_save(values[0], values[1] if is_path else getattr(values[1], "name", None))

    def save_folder(values: list[Any], given: Any) -> None:
        path: Any = given.get("checkpoint_id") or getattr(given.get("storage_writer"), "path", None)
        for file in files_under(path):
            is_replaced = file.endswith((".metadata", ".distcp", ".safetensors"))
            if is_replaced and os.path.dirname(file) == os.path.abspath(path):
                files.before_write(file, "overwrite")
        on_save(values[0], path)

    def load_file(values: list[Any], _: Any) -> None:
        files.note_read(values[0], is_checkpoint=True)

    def patch_safetensors(module: Any) -> None:
        before([module], "save_file", save_file)
        before([module], "load_file", load_file)

    def patch_distributed(module: Any) -> None:
        # The package takes these names from the module once that has been imported.
        for name in "save", "async_save", "save_state_dict":
            before([module], name, save_folder)

    before([torch.serialization, torch], "save", save_file)
    before([torch.serialization, torch], "load", load_file)
    after_import(
        {"safetensors.torch": patch_safetensors, f"{DCP}.state_dict_saver": patch_distributed}
    )
    # A rank may have been forked from a process that had imported the package already.
    if (package := sys.modules.get(DCP)) is not None:
        for name in "save", "async_save", "save_state_dict":
            guard.patch(package, name, getattr(package.state_dict_saver, name))


def is_checkpoint(saved: Any, names: set[str], storages: set[int]) -> bool:
    """Whether this has training state, unlike saved metrics. The job's weights have these names."""
    for key, value in entries(saved, "", 0):
        is_owner = isinstance(value, (torch.nn.Module, torch.optim.Optimizer))
        if is_owner or key == "param_groups" or hasattr(value, "load_state_dict"):
            return True
        if torch.is_tensor(value) and (last_word(key) in names or address(value) in storages):
            return True
    return False


def entries(value: Any, key: str, depth: int) -> Iterator[tuple[str, Any]]:
    yield key, value
    if depth < DEEPEST and isinstance(value, (Mapping, list, tuple)):
        for inner, each in value.items() if isinstance(value, Mapping) else enumerate(value[:64]):
            yield from entries(each, str(inner), depth + 1)


def last_word(name: str) -> str:
    """The end of a parameter's name, which is the same under any wrapper's prefix."""
    return name.rpartition(".")[2]


def address(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_sparse
    return int(tensor.untyped_storage().data_ptr()) if is_plain else 0
