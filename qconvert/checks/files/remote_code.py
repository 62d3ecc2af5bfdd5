"""The Python files that a config names for `trust_remote_code`. They are parsed and compared, and never run."""

import ast
import posixpath
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from qconvert.checkpoint.contents import folder_of
from qconvert.checkpoint.loader_documents import SideDocuments
from qconvert.checks.files.differences import differing_file, lost_file
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode, Severity
from qconvert.io.json_documents import Json
from qconvert.models.census import architectures


class RemoteCode(NamedTuple):
    """The code that a release needs."""

    files: list[str]  # those that its configs name, and those that these import
    missing: list[Finding]  # one for each that is not there


def find_remote_code(release: SideDocuments) -> RemoteCode:
    """Follows each config's `auto_map`, and then the relative imports of the files that it reaches."""
    configs = {file: release.settings(file) for file in release.known if file.endswith("config.json")}
    for part in release.checkpoint.parts:
        configs[part.config_file or ""] = part.config
    pending: deque[tuple[str, str]] = deque()  # a module, and the file that needs it
    for config_file, config in configs.items():
        pending.extend((module, config_file) for module in _mapped_modules(config))

    # transformers runs its own code for an architecture that it has, unless it is told to trust the folder's.
    is_native = str(release.checkpoint.config.get("model_type")) in architectures()
    severity: Severity = "warning" if is_native else "error"
    files: dict[str, None] = {}  # an ordered set
    missing = []
    while pending:
        module, needed_by = pending.popleft()
        path = posixpath.normpath(folder_of(needed_by) + module.replace(".", "/"))
        file = f"{path}.py" if f"{path}.py" in release.files else f"{path}/__init__.py"
        if file not in release.files:
            problem = f"{needed_by} needs this code, and it is missing"
            effect = "Loading with trust_remote_code fails"
            missing.append(Finding(FindingCode.MISSING_FILE, f"{path}.py", problem, effect, "Restore it", severity))
        elif file not in files:
            files[file] = None
            pending.extend((imported, file) for imported in _relative_imports(release.get(file)))
    return RemoteCode(list(files), missing)


def compare_remote_code(release: SideDocuments, source: SideDocuments) -> Iterator[Finding]:
    """Yields a finding for each file of the source's code that the release needs and lacks, or has changed."""
    for file in find_remote_code(source).files:
        if file not in release.files:
            if _names_any_code(release, file):
                yield lost_file(file)
        elif release.get(file) and source.get(file) and not _is_same_code(release, source, file):
            yield differing_file(file, "its code is not the source's")


def _mapped_modules(config: Json) -> Iterator[str]:
    """Yields the modules that a config's `auto_map` names, but for those that lie in another repository."""
    auto_map = config.get("auto_map")
    entries = list(auto_map.values()) if isinstance(auto_map, dict) else [auto_map]
    for entry in entries:
        class_paths = entry if isinstance(entry, list) else [entry]
        for class_path in class_paths:
            if isinstance(class_path, str) and "." in class_path and "--" not in class_path:
                yield class_path.rpartition(".")[0]


def _relative_imports(tree: ast.Module | None) -> Iterator[str]:
    """Yields the modules that a file imports from its own folder. A file that does not parse has no tree."""
    if tree is None:
        return
    for statement in tree.body:
        if isinstance(statement, ast.ImportFrom) and statement.level == 1 and statement.module:
            yield statement.module


def _names_any_code(release: SideDocuments, code_file: str) -> bool:
    """Whether the model's config, or one in or above this file's folder, names code. If none does, none is needed."""
    configs = [release.checkpoint.config]
    for file in release.known:
        if file.endswith("config.json") and code_file.startswith(folder_of(file)):
            configs.append(release.settings(file))
    return any(any(_mapped_modules(config)) for config in configs)


def _is_same_code(release: SideDocuments, source: SideDocuments, file: str) -> bool:
    """Whether the two have one syntax tree, whatever their comments and layout."""
    if release.content(file) == source.content(file):
        return True
    return ast.dump(release.parsed(file)) == ast.dump(source.parsed(file))
