"""The wheel `calibrant-runtime` installs this as `calibrant.py`, so that `import calibrant` works with it alone.

It puts the full package in its own place if there is one, and otherwise the same source in `calibrant_runtime/`.
"""

import runpy
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def _full_package() -> ModuleSpec | None:
    """Python itself prefers it within one folder, but not later on the path, or in an editable install."""
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    found = (finder.find_spec("calibrant", [folder]) for finder in finders for folder in sys.path)
    return next((spec for spec in found if spec and spec.origin and spec.submodule_search_locations), None)


def _import_package() -> None:
    runtime = Path(__file__).with_name("calibrant_runtime") / "__init__.py"
    spec = _full_package() or spec_from_file_location("calibrant", runtime)
    assert spec is not None and spec.loader is not None
    sys.modules["calibrant"] = package = module_from_spec(spec)
    spec.loader.exec_module(package)


if __name__ in ("calibrant", "__main__"):
    _import_package()
if __name__ == "__main__":
    runpy.run_module("calibrant.__main__", run_name="__main__")
