"""Finds and digests the team's own code without running it. Libraries count by their version."""

import ast
import hashlib
import json
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, ModuleType
from unittest.mock import NonCallableMock

_OURS = Path(__file__).parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_WORDS_OF_A_STOCK_TEST = {"pytest", "mark", "robust", "gate", "verify"}
_SHAPE_NO_EPISODE = {"render", "close"}


def digest_of(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(files))).hexdigest()


def own_code() -> str:
    return digest_of(_OURS.rglob("*.py"))


def variables_named_in(files: Iterable[Path]) -> dict[str, str]:
    """The environment variables whose names stand in quotes in these files."""
    quoted = (re.findall(rb"""["']([\w.-]+)["']""", file.read_bytes()) for file in files)
    names = {name.decode() for each in quoted for name in each}
    return {name: os.environ[name] for name in sorted(names & os.environ.keys())}


def definitions_digest(settings: str, more_files: Iterable[Path] = ()) -> str:
    """Of the code that the objects named in these settings may reach, by name.

    So a comment does not count, and nor does a policy that shares a file with its environment.
    """
    statements = [x for file in users_files(settings) | {*more_files} for x in _statements(file)]
    unreached: dict[str, list[ast.stmt]] = {}
    reached: list[ast.stmt] = []
    for each in statements:
        if isinstance(each, ast.FunctionDef | ast.ClassDef) and not each.decorator_list:
            unreached.setdefault(each.name, []).append(each)
        elif not isinstance(each, ast.Import | ast.ImportFrom) or _renames(each):
            reached.append(each)
    texts, waiting = [], [settings, *map(ast.unparse, reached)]
    while waiting:
        texts.append(waiting.pop())
        names = set(re.findall(r"\w+", texts[-1])) & unreached.keys()
        waiting += [ast.unparse(each) for name in names for each in unreached.pop(name)]
    return hashlib.sha256(repr(sorted(set(texts) - {settings})).encode()).hexdigest()


def _renames(statement: ast.Import | ast.ImportFrom) -> bool:
    return any(alias.asname for alias in statement.names)


def _statements(file: Path) -> list[ast.stmt]:
    """Without docstrings."""
    try:
        module = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # a compiled extension
        return [ast.Expr(ast.Constant(digest_of([file])))]
    for node in ast.walk(module):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [
                each
                for each in node.body
                if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
            ]
    return module.body


def objects_named_in(settings: str) -> list[str]:
    """The import paths in these settings, which are given as JSON."""
    texts = map(json.loads, re.findall(r'"(?:[^"\\]|\\.)*"', settings))
    return [text for text in texts if re.fullmatch(r"\S.*:[\w.-]+", text)]


def files_of(source: str) -> list[Path]:
    """The files that importing this module or file may run, less those that they import."""
    if source.endswith(".py"):
        return [Path(source)]
    top, *rest = source.split(".")
    try:
        found = find_spec(top)  # of the top level only, which imports nothing
    except (ImportError, ValueError):
        return []
    if found is None:
        return []
    folders = found.submodule_search_locations or ()
    inside = [file for folder in folders for file in _along(Path(folder), rest)]
    return inside + ([Path(found.origin)] if found.has_location and found.origin else [])


def users_files(settings: str) -> set[Path]:
    """Each module that these settings, as JSON, name by import path, and what it imports."""
    sources = (name.rpartition(":")[0] for name in objects_named_in(settings))
    return files_behind(file for source in sources for file in files_of(source))


def already_run() -> set[Path]:
    """The team's modules that this process has imported, less tests that only call `verify`."""
    names = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    files = {Path(name) for name in names if isinstance(name, str) and _is_users_source(name)}
    return {file for file in files if file.is_file() and not _is_stock(file)}


@cache
def _is_users_source(name: str) -> bool:
    """Thousands of the imported modules are libraries', which their path shows without parsing."""
    is_installed = f"{os.sep}site-packages{os.sep}" in name
    return name.endswith(".py") and not is_installed and is_users(Path(name))


def _is_stock(file: Path) -> bool:
    words = set[str]()
    for statement in _statements(file):
        for node in ast.walk(statement):
            if isinstance(node, ast.Name):
                words.add(node.id)
            elif isinstance(node, ast.Attribute):
                words.add(node.attr)
            elif isinstance(node, ast.alias):
                words.add(node.name)
    return words <= _WORDS_OF_A_STOCK_TEST


def patches_of(modules: Iterable[ModuleType], by: Iterable[Path]) -> Iterator[str]:
    """The functions and constants in these modules and their classes that `by` has replaced."""
    words = {word for file in by for word in re.findall(r"\w+", file.read_text(errors="replace"))}
    for module in modules:
        classes = [value for value in vars(module).values() if isinstance(value, type)]
        holders: list[ModuleType | type] = [module]
        holders += [kind for kind in classes if kind.__module__ == module.__name__]
        for holder in holders:
            for name in sorted(words & vars(holder).keys() - _SHAPE_NO_EPISODE):
                if _is_replaced(vars(holder)[name], name, Path(module.__file__ or "")):
                    yield f"{holder.__name__}.{name}"


def _is_replaced(value: object, name: str, file: Path) -> bool:
    if isinstance(value, int | float):
        written = [
            ast.unparse(node).partition(" = ")[2]
            for statement in _statements(file)
            for node in ast.walk(statement)
            if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign)
            and re.search(rf"\b{name}\b", ast.unparse(node).partition("=")[0])
        ]
        with suppress(SyntaxError, ValueError, TypeError):  # it is computed, or one of a tuple
            return bool(written) and value not in [float(ast.literal_eval(x)) for x in written]
        return False
    if isinstance(value, property):
        value = value.fget
    elif isinstance(value, staticmethod | classmethod):
        value = value.__func__
    if isinstance(value, FunctionType):
        source = Path(value.__code__.co_filename)
        return source.is_file() and is_users(source)
    return isinstance(value, NonCallableMock)


def files_behind(files: Iterable[Path]) -> set[Path]:
    found, waiting = set[Path](), list(files)
    while waiting:
        file = waiting.pop().resolve()
        if file not in found and file.is_file() and is_users(file):
            found.add(file)
            waiting += _imported_by(file)
    return found


def is_users(file: Path) -> bool:
    return not (library_of(file) or is_ours(file) or file.is_relative_to(_STANDARD_LIBRARY))


def is_ours(file: Path) -> bool:
    return file.is_relative_to(_OURS)


def library_of(file: Path) -> str | None:
    """The installed package that holds this file, wherever it was installed to."""
    for inner in (file, *file.parents):
        folder = inner.parent
        if folder.name in ("site-packages", "dist-packages") or inner.name in _installed_in(folder):
            return inner.name.partition(".")[0]
    return None


@cache
def _installed_in(folder: Path) -> set[str]:
    """The files and folders that `pip install --target` has put here."""
    if folder.name in ("site-packages", "dist-packages") or not os.path.isdir(folder):
        return set()
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return {name for record in records for name in re.findall(r"(?m)^\w[^/,]*", record)}


def _along(folder: Path, parts: Iterable[str]) -> Iterator[Path]:
    """The files that importing a dotted name from this folder may run."""
    yield folder / "__init__.py"
    for part in filter(None, parts):
        yield from (folder / f"{part}.py", folder / part / "__init__.py")
        folder = folder / part


def _imported_by(file: Path) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # compiled, or broken in a way that importing it reports
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (each for alias in node.names for each in files_of(alias.name))
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module or ''}.{alias.name}" for alias in node.names):
                if not node.level:
                    yield from files_of(name)
                elif node.level <= len(file.parents):
                    yield from _along(file.parents[node.level - 1], name.split("."))
