"""Where a task's code is: the meaning of `task.use`."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from beer_flwr.errors import ConfigError, suggestion
from beer_flwr.fleet.storage import read_bytes

BUILT_IN = {
    "digits": "beer_flwr.tasks.digits:Digits",
    "conformance": "beer_flwr.tasks.conformance:Conformance",
}


@dataclass(frozen=True)
class TaskSource:
    """A parsed `task.use`. Imports start in `folder`: the app's, the task's or the fleet file's."""

    kind: Literal["module", "file", "flower"]
    folder: Path
    name: str = ""  # of the module or the file
    factory: str = ""

    @classmethod
    def parse(cls, use: str, folder: Path) -> "TaskSource":
        """Paths in `use` are relative to `folder`. Nothing is imported."""
        use = BUILT_IN.get(use.strip().lower(), use.strip()).replace("\\", "/")
        if use.lower().startswith("flower:"):
            app = (folder / Path(use[len("flower:") :]).expanduser()).resolve()
            if not (app / "pyproject.toml").is_file():
                above = (app.parent / "pyproject.toml").is_file() and app.exists()
                hint = f" Name the folder that has one, {app.parent}." * above
                raise ConfigError(f"no Flower app is in {app}: it has no pyproject.toml.{hint}")
            return cls("flower", app)

        target, _, factory = use.rpartition(":")
        if not target or not factory.isidentifier():
            if use.lower().endswith(".py"):
                raise ConfigError(f"name the function that makes the task, as in '{use}:make'.")
            forms = [*BUILT_IN, "file.py:factory", "module:factory", "flower:DIR"]
            raise ConfigError(f"{use!r} is not a task. {suggestion(use, forms)}")
        if all(map(str.isidentifier, target.split("."))) and not target.lower().endswith(".py"):
            return cls("module", folder.resolve(), target, factory)
        path = (folder / Path(target).expanduser()).resolve()
        if not path.is_file():
            raise ConfigError(f"the task file {path} does not exist.")
        return cls("file", path.parent, path.name, factory)

    @property
    def use(self) -> str:
        """The task as a `task.use` value that is relative to `folder`."""
        return "flower:." if self.kind == "flower" else f"{self.name}:{self.factory}"

    @property
    def built_in(self) -> bool:
        return self.use in BUILT_IN.values()

    def files(self) -> set[Path]:
        """The code in `folder` that a device needs. Never data: that is private."""
        if self.built_in:
            return set()
        if self.kind == "flower":
            return {self.folder / "pyproject.toml", *_code_under(self.folder)}
        found: set[Path] = set()
        queue = [self.folder / self.name] if self.kind == "file" else self._local(self.name)
        while queue:
            if (path := queue.pop()) not in found:
                found.add(path)
                queue += (file for module in _imports(path) for file in self._local(module))
        return found

    def _local(self, module: str) -> list[Path]:
        """The files in `folder` that importing the module may run."""
        top = self.folder / module.partition(".")[0]
        # As in Python, a package comes before a module, and that before a plain folder.
        if top.with_suffix(".py").is_file() and not (top / "__init__.py").is_file():
            return [top.with_suffix(".py")]
        return [*_code_under(top)]


def _code_under(folder: Path) -> Iterator[Path]:
    """Python files, but not those of hidden folders, virtual environments or bundles."""
    if folder.is_dir() and not any((folder / m).exists() for m in ("pyvenv.cfg", "bundle.json")):
        yield from folder.glob("*.py")
        for child in folder.iterdir():
            if not child.name.startswith(".") and not child.is_symlink():
                yield from _code_under(child)


def _imports(path: Path) -> Iterator[str]:
    if b"\0" in (source := read_bytes(path)):  # As in UTF-16.
        raise ConfigError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}.") from None
    for statement in ast.walk(tree):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            yield statement.module
