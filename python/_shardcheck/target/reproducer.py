"""Picks the parts of `support.py` that a reproducer needs, by its syntax tree."""

from __future__ import annotations

import ast
from pathlib import Path

SUPPORT = Path(__file__).with_name("support.py").read_text()
IMPORTS = (ast.Import, ast.ImportFrom)
DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
IMPLIED_METHODS = {"__init__", "forward"}


def mentioned(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def defined() -> list[str]:
    body = ast.parse(SUPPORT).body
    aliases = [alias for node in body if isinstance(node, IMPORTS) for alias in node.names]
    names = [node.name for node in body if isinstance(node, DEFINITIONS)]
    return [alias.asname or alias.name for alias in aliases] + names


def needed_by(code: str) -> tuple[list[str], list[str]]:
    """The imports and the definitions that `code` mentions, itself or through them."""
    body, used = ast.parse(SUPPORT).body, mentioned(ast.parse(code))
    definitions = [node for node in body if isinstance(node, DEFINITIONS)]
    while more := set().union(*(mentioned(d) for d in definitions if d.name in used)) - used:
        used |= more
    # A method may name its own class in an annotation.
    used |= {"annotations" for d in definitions if d.name in used and isinstance(d, ast.ClassDef)}
    imports = [node for node in body if isinstance(node, IMPORTS)]
    for node in imports:
        node.names = [alias for alias in node.names if (alias.asname or alias.name) in used]
    kept = [node for node in definitions if node.name in used]
    nodes = (each for tree in (ast.parse(code), *kept) for each in ast.walk(tree))
    called = {each.attr for each in nodes if isinstance(each, ast.Attribute)} | IMPLIED_METHODS
    sources = [source(node, called) for node in kept]
    return [ast.unparse(node) for node in imports if node.names], sources


def source(node: ast.FunctionDef | ast.ClassDef, called: set[str]) -> str:
    """With its decorators and its comments, and without the methods that nothing calls."""
    first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
    numbers = set(range(first, (node.end_lineno or 0) + 1))
    for method in node.body if isinstance(node, ast.ClassDef) else ():
        if isinstance(method, ast.FunctionDef) and method.name not in called:
            numbers -= set(range(method.lineno - 1, (method.end_lineno or 0) + 1))
    return "\n".join(SUPPORT.splitlines()[number - 1] for number in sorted(numbers))
