"""The files that a path, a folder or a glob stands for."""

import glob
import itertools
import mimetypes
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from lit_chunkce.data.files import KINDS, Kind, kind_of, stem_of, suffix_of

_EXPECTED = ", ".join(KINDS)
_PROSE = (".md", ".markdown", ".rst", ".tex")
# A path with any other ending may be records under an odd name, which must not be taken for prose.
_CODE = (".py", ".c", ".h", ".cpp", ".rs", ".go", ".java", ".js", ".ts")
# Files that describe a folder, or build it.
_BOILERPLATE = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|contributing|requirements|constraints)([-_.]\w+)?\.(txt|md|rst)"
    r"|(robots|cmakelists)\.txt|(dataset_infos?|package(-lock)?|tsconfig)\.json|licen[cs]e|makefile"
)


def find_files(location: str, holds_records: Callable[[Path], bool]) -> dict[Path, tuple[str, ...]]:
    """Each file, with its place below the location's folder, in an order that is the same on every machine.

    A glob that spells out an ending, as ``*.md`` does, gives files of that kind, whatever it is.
    """
    if os.path.isfile(location):
        if suffix_of(Path(location)) not in (*KINDS, *_PROSE, *_CODE):
            raise ValueError(
                f"{location}: cannot tell the format from the name. Expected one of {_EXPECTED}, with or without .gz. "
                "To read it as plain text, name it by a glob that spells out its ending."
            )
        return {Path(location): (Path(location).name,)}
    is_folder = os.path.isdir(location)
    matches = [location] if is_folder else sorted(glob.glob(location, recursive=True))
    if not matches and glob.escape(location) == location:
        raise FileNotFoundError(f"{location}: found no file or folder of that name (working folder: {Path.cwd()}).")
    direct = {Path(match) for match in matches if not os.path.isdir(match)}
    seen: set[str] = set()
    found = direct | {path for match in matches if os.path.isdir(match) for path in _walk(match, seen)}
    name, ending = Path(location).name, suffix_of(Path(location))
    named = direct if (ending and "*" not in ending) or glob.escape(name) == name else set()
    files = named | _choose(found - named, holds_records)
    if not files:
        raise FileNotFoundError(
            f"{location}: found no data there that is one of {_EXPECTED}, {', '.join(_PROSE)} (working folder: "
            f"{Path.cwd()}). Other text files are read when a glob names them, as '**/*.py' does."
        )
    _report_the_rest(location, files, found - files)
    top = len(list(itertools.takewhile(lambda part: is_folder or glob.escape(part) == part, Path(location).parts)))
    return {path: path.parts[top:] for path in sorted(files)}


def _choose(found: set[Path], holds_records: Callable[[Path], bool]) -> set[Path]:
    """The data among a folder's files."""
    known = {path for path in found if suffix_of(path) in (*KINDS, *_PROSE)}
    data = {path for path in known if not _is_boilerplate(path)}
    prose = {path for path in data if suffix_of(path) in _PROSE}
    files = {path for path in data - prose if kind_of(path) <= Kind.TEXT}
    others = data - prose - files
    if files or len(prose) > len(others):
        # Beside text and JSON files, a table may be an index or a copy of them.
        copied = {path.with_name(stem_of(path)) for path in files if kind_of(path) is Kind.JSON}
        tables = (path for path in others if kind_of(path) < Kind.NPY and path.with_name(stem_of(path)) not in copied)
        others = set(filter(holds_records, tables))
    files |= others
    # A few pages beside records describe them. Among other pages, a README is one more.
    if len(prose) > (records := sum(kind_of(path) is not Kind.TEXT for path in files)):
        files |= prose
    if files and not records:
        files |= {path for path in known if path.name.lower().startswith("readme")}
    return files or (known if known == found else set())


def _report_the_rest(location: str, files: set[Path], others: set[Path]) -> None:
    def may_be_data(path: Path) -> bool:
        kind = (mimetypes.guess_type(path.name)[0] or "").partition("/")[0]
        return kind not in ("image", "audio", "video", "font") and not _is_boilerplate(path)

    left_out = set(filter(may_be_data, others))
    if len(left_out) > max(len(files), 2):
        raise ValueError(
            f"{location}: most files there are of other kinds, such as {min(left_out)}, and only {len(files)} would "
            f"be read, such as {min(files)}. Name those that you mean by a glob with their ending, as in '**/*.txt'."
        )
    if left_out:
        warnings.warn(
            f"{location}: left out {len(left_out)} file(s) of other kinds, such as {min(left_out)}. "
            "To read them too, add a glob that names their ending.",
            stacklevel=2,
        )


def _is_boilerplate(path: Path) -> bool:
    return bool(_BOILERPLATE.fullmatch(path.name.lower()))


def _walk(folder: str, seen: set[str]) -> Iterator[Path]:
    """The files under a folder that are not hidden. Links are followed, and no folder is entered twice."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX", "__pycache__")))
        yield from (Path(parent, name) for name in names if not name.startswith("."))
