"""The sitecustomize of a job's Pythons. It adds wiretrain_torch, job_setup's packages and the changes to
torch, and then runs the sitecustomize that it hides.

It imports torch only if the script's first lines do. Others set variables that torch must find as it loads.
"""

from __future__ import annotations

import importlib.util
import os
import site
import sys
from importlib.machinery import ModuleSpec, PathFinder

FOLDER = os.path.dirname(__file__)
CODE = os.path.dirname(FOLDER)  # The supervisor's unpacked archive.


class OwnPackages:
    """Finds wiretrain_node and the contract, whose folder stays off the script's sys.path."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_missing_parent = name == "ansible_collections" and not PathFinder.find_spec(name)
        if is_missing_parent or name in ("wiretrain_node", "ansible_collections.wiretrain"):
            return PathFinder.find_spec(name, [os.path.join(CODE, *name.split(".")[:-1])])
        return None


def _add_packages() -> None:
    """Behind the standard library and ahead of the image's packages, also those from `pip install -e`."""
    paths, finders = list(sys.path), list(sys.meta_path)
    sys.path.append(os.path.join(CODE, "helpers"))
    for variable in ("WIRETRAIN_PACKAGES", "WIRETRAIN_REQUIREMENTS"):  # Of job_setup, and of a pod's venv.
        packages = os.environ.get(variable, "")
        if f"/python{sys.version_info.major}.{sys.version_info.minor}/" in packages:
            site.addsitedir(packages)
    sites = {*site.getsitepackages(), site.getusersitepackages()}
    first = next((index for index, path in enumerate(paths) if path in sites), len(paths))
    sys.path[:] = [*paths[:first], *(path for path in sys.path if path not in paths), *paths[first:]]
    sys.meta_path.sort(key=finders.__contains__)


def _run_the_images_own() -> None:
    spec = PathFinder.find_spec(__name__)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _start() -> None:
    sys.path[:] = [path for path in sys.path if path != FOLDER]
    _add_packages()
    sys.meta_path.insert(0, OwnPackages())


def _start_cold() -> None:
    _start()
    if "WIRETRAIN_EVENTS_PIPE" in os.environ:  # Only the training has it, and job_setup does not.
        table = importlib.import_module("wiretrain_node.patches.table")
        table.install()
        table.start()
    _run_the_images_own()


def _start_warm() -> None:
    may_run = False
    try:
        _start()
        may_run = importlib.import_module("wiretrain_node.patches.warm.worker").stand_by(_run_the_images_own)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:  # After an error here, Python would go on and run the script.
        if not may_run:
            os._exit(1)


if __name__ == "sitecustomize":
    _start_warm() if os.environ.pop("WIRETRAIN_WARM_WORKER", None) else _start_cold()
