"""Getting the recipes' products into an engine."""

import logging
from functools import partial
from pathlib import Path

from .cache import digest, locked
from .commands import SCRIPTS
from .debian import debian_repository
from .engine import LABEL, Engine
from .machine import NESTING
from .recipes import MACHINE, NODE, REPOSITORIES, Recipe
from .waiting import in_parallel

log = logging.getLogger(__name__)

SEED_SCRIPT = (SCRIPTS / "make-seed.sh").read_text()
# A volume with the data of an engine that holds the node image. Every host's engine starts from it.
SEED = f"wiretrain-lab-seed-{digest(MACHINE.tag, NODE.tag, SEED_SCRIPT)}"


def repositories() -> dict[str, Path]:
    """The folder of each suite's package repository."""
    return {suite: debian_repository(suite, packages) for suite, packages in REPOSITORIES.items()}


def build(engine: Engine) -> None:
    """Make whatever is missing of the images, the seed and the package repositories."""
    with locked("images"):
        missing = [recipe for recipe in (MACHINE, NODE) if not engine.inspect("image", recipe.tag)]
        if missing:
            log.info("Building the lab's images, which takes a few minutes the first time")

        def machine_and_seed() -> None:
            if MACHINE in missing:
                _import(engine, MACHINE)
            repositories()
            _ensure_seed(engine)

        in_parallel([machine_and_seed, *([partial(_import, engine, NODE)] if NODE in missing else [])])


def remove(engine: Engine) -> None:
    """Remove the images and seeds of this and all earlier recipes."""
    tags = engine.docker("images", "--format={{.Repository}}:{{.Tag}}", "wiretrain-lab/*").stdout.split()
    if tags:
        engine.docker("rmi", *tags)
    if seeds := engine.docker("volume", "ls", "--quiet", f"--filter=label={LABEL}").stdout.split():
        engine.docker("volume", "rm", *seeds)


def _import(engine: Engine, recipe: Recipe) -> None:
    engine.docker("import", *_changes(recipe), recipe.rootfs(), recipe.tag)
    log.info("Built %s", recipe.tag)


def _changes(recipe: Recipe) -> list[str]:
    return [f"--change={setting}" for setting in recipe.settings]


def _ensure_seed(engine: Engine) -> None:
    engine.docker("volume", "create", f"--label={LABEL}", SEED)
    run = ["run", "--rm", "--network=none", f"--volume={SEED}:/seed"]
    if engine.docker(*run, MACHINE.tag, "test", "-e", "/seed/complete", check=False).returncode:
        run += [*NESTING, f"--volume={NODE.rootfs()}:/rootfs.tar:ro"]
        engine.docker(
            *run, MACHINE.tag, "sh", "-c", SEED_SCRIPT, "sh", *_changes(NODE), "/rootfs.tar", NODE.tag
        )
