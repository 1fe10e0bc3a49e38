"""Lets another process import a user's modules as the user's own process did."""

import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

ModuleVersions = dict[str, tuple[str, int]]  # each module's file, and when that was last changed


def import_path() -> list[str]:
    """`sys.path`, in a form that means the same in any working directory."""
    return [str(Path(folder).absolute()) for folder in sys.path]


def extend_import_path(senders_path: list[str]) -> None:
    """Adds the folders that this process lacks.

    A script's folder goes first, as it did there: its `datasets.py` hides the installed package.
    Libraries go last, since those of a Dask client may be for another Python.
    """
    missing = [folder for folder in senders_path if folder not in sys.path]
    libraries = [folder for folder in missing if _is_library(Path(folder))]
    sys.path[:0] = [folder for folder in missing if folder not in libraries]
    sys.path += libraries


def _is_library(folder: Path) -> bool:
    is_standard = (folder / "os.py").exists()
    return is_standard or folder.name in ("site-packages", "dist-packages", "lib-dynload")


def users_module_versions() -> ModuleVersions:
    """Of the imported modules that are not installed libraries."""
    versions = {}
    for name, module in sys.modules.copy().items():
        file = getattr(module, "__dict__", {}).get("__file__")  # `getattr` wakes lazy modules
        if isinstance(file, str) and not file.startswith(LIBRARY_FOLDERS) and name != "__main__":
            with suppress(OSError):
                versions[name] = file, Path(file).stat().st_mtime_ns
    return versions
