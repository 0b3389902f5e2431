"""Finds the user's code and settings that a convert command or a factory depends on.

Nothing is run. It follows imports, and the names of files that are written out in a script.
"""

import ast
import importlib.util
import itertools
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from ray_eval.core.files import Location
from ray_eval.core.fingerprints import checksums
from ray_eval.engines.factories import Factory
from ray_eval.models.file_names import TENSOR_ENDINGS, TOKENIZER, VOCABULARY, matches

Scripts = tuple[tuple[str, str], ...]
"""The path and the checksum of each file."""

IMPORTING = threading.Lock()
"""Is held while a factory runs, which changes where the process finds its modules."""

_CODE = (".py", ".sh")
_SETTINGS = (".yaml", ".yml", ".toml", ".json", ".cfg", ".conf", ".ini", ".gin")
_DATA = (*_SETTINGS, ".txt", ".csv", ".tsv", ".npy", ".model", ".tiktoken", ".jinja")
_SCRIPTS = _CODE + _DATA
_LOGS = (".txt", ".csv", ".tsv")  # or tables, so they count only where something else says so
_INPUTS = (*VOCABULARY, *(f"*{end}" for end in (*_DATA, *TENSOR_ENDINGS) if end not in _LOGS))
# A run's folder may have a config too, beside checkpoints and metrics that keep changing.
_BASE_MODEL = ("config.json", *TOKENIZER, "model.safetensors", "pytorch_model.bin", "*-of-0*")
_LOG_OPTION = re.compile(r"--(?!no[-_])(\w+[-_])?logs?([-_]?(file|dir|path))?")
_MOST_FOLDERS = 3  # in a path that is written in parts
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_COMPUTED_IMPORT = re.compile(rb"import_module|__import__|spec_from_file_location|runpy")


class ScriptFinder:
    """Lasts for one run, in which it searches once for all the checkpoints of a glob."""

    def __init__(self) -> None:
        self._found: dict[object, Scripts] = {}

    def of_command(self, command: tuple[str, ...], folder: Path) -> Scripts:
        """Returns those that the command names, in its order, and then all that they lead to."""
        with IMPORTING:
            if (command, folder) not in self._found:
                self._found[command, folder] = hashed(
                    _files_of_command(_without_logs(command), folder)
                )
        return self._found[command, folder]

    def inputs_of(self, command: tuple[str, ...], folder: Path, checkpoint: Path) -> Scripts:
        """Returns the weights that the command names, and the files in the folders that it names.

        A folder that holds the checkpoint or the job is left out, since it changes all the time.
        """
        around = {*checkpoint.resolve().parents, *folder.resolve().parents, folder.resolve()}
        named = [folder / name for name in _names_in(_without_logs(command)[1:]) if name]
        places = tuple(one for one in filter(os.path.exists, named) if one.resolve() not in around)
        if places not in self._found:
            self._found[places] = hashed(file for place in places for file in _inputs_at(place))
        return self._found[places]

    def of_factory(self, factory: Factory) -> Scripts:
        """Leaves out its own modules, which `Factory.code` hashes."""
        with IMPORTING:
            if factory not in self._found:
                search = _Search(Path(factory.import_path[0]))
                search.add_module(factory.name.partition(":")[0])
                self._found[factory] = hashed(search.found(but=factory.files()))
        return self._found[factory]


def changed_code(scripts: Scripts) -> str | None:
    """Returns a file that is no longer as it was. A node may keep its code at other paths."""
    code = {path: old for path, old in scripts if path.endswith(_CODE) and _is_file(Path(path))}
    return next((path for path, new in hashed(map(Path, code)) if new != code[path]), None)


def hashed(files: Iterable[Path]) -> Scripts:
    paths = [str(file) for file in files]
    return tuple(zip(paths, checksums(map(Location, paths)), strict=True))


def _without_logs(command: tuple[str, ...]) -> tuple[str, ...]:
    """Drops the value in `--log x.txt` or `--log-dir=x`, which would be new in every run."""
    pairs = itertools.pairwise(("", *command))
    return tuple(word for before, word in pairs if not _is_log(word, before))


def _is_log(word: str, before: str) -> bool:
    """The option may be a switch, so what follows it must look like a log too."""
    option, value = before, word
    if word.startswith("-"):
        option, _, value = word.partition("=")
    return bool(_LOG_OPTION.fullmatch(option)) and Path(value).suffix in ("", ".json", *_LOGS)


def _files_of_command(command: tuple[str, ...], folder: Path) -> list[Path]:
    named = _named_in(command, folder)
    search = _Search(folder)
    search.add_scripts(named)
    search.add_scripts(folder / word for word in command if _is_program(folder / word, folder))
    search.add_command(" ".join(command), folder)
    for option, code in itertools.pairwise(command):
        if option == "-c":
            search.add_python(code.encode(), folder / "-c")
    return [*named, *search.found(but=named)]


def _named_in(command: tuple[str, ...], folder: Path) -> list[Path]:
    """Finds the files named as in `--config=cfg.yaml`, `sh -c 'python x.py'` or `-m tools.x`."""
    names = _names_in(command)
    for option, module in itertools.pairwise(command):
        if option == "-m":
            names.append(module.replace(".", "/") + ".py")
    return [folder / name for name in names if name.endswith(_SCRIPTS) and _is_file(folder / name)]


def _names_in(words: Iterable[str]) -> list[str]:
    return [name for word in words for name in dict.fromkeys([word, *re.split(r"[=,\s]", word)])]


def _inputs_at(place: Path) -> list[Path]:
    """A model's folder may hold its code too."""
    if not place.is_dir():
        return [place] if place.name.endswith(TENSOR_ENDINGS) and _is_file(place) else []
    if not any(matches(file.name, _INPUTS) for file in place.glob("*")):
        return []  # such as a folder of logs, which the command may write to
    endings = (*_DATA, *TENSOR_ENDINGS, *(_CODE if _is_file(place / "config.json") else ()))
    return sorted(
        file for file in place.glob("*") if file.name.endswith(endings) and _is_file(file)
    )


class _Search:
    """Takes too much where it is in doubt, which costs only time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: set[Path] = set()
        self._unread: list[Path] = []
        self._modules: set[str] = set()
        python_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        self._roots = {folder, *(folder / entry for entry in python_path)}

    def found(self, but: Iterable[Path]) -> list[Path]:
        """Looks for every import in every folder, since any script may add a folder."""
        done: set[tuple[Path, str]] = set()
        while True:
            while self._unread:
                self._read(self._unread.pop())
            left = set(itertools.product(self._roots, self._modules)) - done
            if not left:
                break
            for root, module in left:
                if _is_users(module, root):
                    self.add(_files_of(module, root))
            done |= left
        new = self._files - {file.resolve() for file in but}
        return sorted(new, key=lambda file: (file.name, file))

    def add(self, files: Iterable[Path]) -> None:
        new = {file.resolve() for file in files if _is_file(file)} - self._files
        self._files |= new
        self._unread += [file for file in new if file.suffix not in _DATA]

    def add_scripts(self, files: Iterable[Path]) -> None:
        """A script that is run, and not imported, finds modules beside itself."""
        scripts = [file for file in files if _is_file(file)]
        self.add(scripts)
        self._roots.update(one.resolve().parent for one in scripts if one.suffix not in _DATA)

    def add_command(self, text: str, beside: Path) -> None:
        without_outputs = re.sub(r"(>+|\btee( -a)?)\s*\S+", "", text)
        words = re.findall(r"[^\s=,:;&|()<'\"]+", without_outputs)
        for word in words:
            self._add_named(word, beside)
        for folders in re.findall(r"PYTHONPATH=(\S+)", text):
            self._roots.update(self._folder / name for name in folders.strip("'\"").split(":"))
        for option, module in itertools.pairwise(words):
            if option == "-m":
                self.add_module(f"{module}.__main__")

    def add_python(self, source: bytes, file: Path) -> None:
        try:
            nodes = list(ast.walk(ast.parse(source)))
        except (SyntaxError, ValueError):  # running it will tell
            return
        outputs = {part for node in nodes for part in _output_of(node)}
        texts = _texts(node for node in nodes if node not in outputs)
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._add_import(node, file)
        for text in texts:
            self._add_named(text, file.parent)
        bases = {self._folder, file.parent, file.parent.parent}
        self._add_joined(texts, bases)
        if b"sys.path" in source:
            folders = (base / text for base in bases for text in ("", *texts))
            self._roots.update(filter(os.path.isdir, folders))
        if _COMPUTED_IMPORT.search(source):
            self.add(file.parent.glob("*.py"))

    def add_module(self, name: str) -> None:
        if name not in self._modules:
            self._modules.add(name)
            self.add(file for root in _editable_roots(name) for file in _files_of(name, root))

    def _read(self, file: Path) -> None:
        content = file.read_bytes()
        if file.suffix == ".py" or re.match(rb"#!.*python", content):
            self.add_python(content, file)
        else:
            self.add_command(content.decode(errors="replace"), file.parent)

    def _add_import(self, node: ast.Import | ast.ImportFrom, file: Path) -> None:
        names = [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom) and node.module:
            names = [f"{node.module}.{name}" for name in names]
        level = node.level if isinstance(node, ast.ImportFrom) else 0
        for name in names:
            if level:
                self.add(_files_of(name, file.parent / ("../" * (level - 1))))
            else:
                self.add_module(name)

    def _add_named(self, name: str, beside: Path) -> None:
        """A name may follow a computed folder, as in `$(dirname $0)/x.py` or `f"{here}/x.json"`."""
        if name.endswith(_SCRIPTS):
            last = name.rpartition("/")[2]
            self.add_scripts([self._folder / name, beside / name.lstrip("/"), beside / last])
        elif _is_name(name):
            for place in {self._folder / name, beside / name}:
                if _is_file(place / "config.json"):
                    files = (one for one in place.glob("*") if matches(one.name, _BASE_MODEL))
                    self._files.update(file.resolve() for file in files if _is_file(file))

    def _add_joined(self, texts: set[str], folders: set[Path]) -> None:
        """A path may be written in parts, as in `here / "conf" / "model.json"`."""
        names = [text for text in texts if text.endswith(_CODE) or matches(text, _INPUTS)]
        names = [name for name in names if name.endswith(_SCRIPTS)]
        for _ in range(_MOST_FOLDERS if names else 0):
            inside = (folder / text for folder in folders for text in filter(_is_name, texts))
            folders = set(filter(os.path.isdir, inside))
            self.add_scripts(folder / name for folder in folders for name in names)


def _is_name(text: str) -> bool:
    return bool(text.strip("./"))


def _texts(nodes: Iterable[ast.AST]) -> set[str]:
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


def _output_of(node: ast.AST) -> Iterable[ast.AST]:
    """Returns the nodes that name a file which it writes, and which would be new in every run."""
    if isinstance(node, ast.Attribute) and node.attr in ("write_text", "write_bytes"):
        return ast.walk(node)
    if not isinstance(node, ast.Call):
        return ()
    arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
    has_mode = any(re.fullmatch("[wax][bt]?", text) for text in _texts(arguments))
    return ast.walk(node) if has_mode and ast.unparse(node.func).endswith("open") else ()


def _files_of(module: str, root: Path) -> Iterator[Path]:
    """Yields every file that importing `a.b.c` from this folder could run."""
    for part in module.split("."):
        yield root / f"{part}.py"
        root /= part
        yield root / "__init__.py"


def _editable_roots(module: str) -> list[Path]:
    """Returns where its package lies, if that is installed from the user's own folder."""
    package = module.partition(".")[0]
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
    return [Path(place).parent for place in places if _is_users(module, Path(place))]


def _is_users(module: str, folder: Path) -> bool:
    """The versions of libraries are no part of an id."""
    package = module.partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in ("ray_eval", "__main__")
    return not is_library and _LIBRARY_FOLDERS.isdisjoint(folder.parts)


def _is_program(file: Path, folder: Path) -> bool:
    """Says whether it is a script in the folder whose name has no telling end, as `./convert`."""
    if not (file.is_relative_to(folder) and _is_file(file)):
        return False
    with file.open("rb") as opened:
        return opened.read(2) == b"#!"


def _is_file(file: Path) -> bool:
    try:
        return file.is_file() and file.stat().st_size > 0
    except OSError:  # any text in a script may be tried, however long
        return False
