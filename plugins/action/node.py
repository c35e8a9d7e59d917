"""Gives the node module what only the controller has: the supervisor, the login and perhaps the image."""

from __future__ import annotations

import base64
import fcntl
from pathlib import Path
from typing import Any

from ansible import constants

from ..module_utils import engine
from ..module_utils.commands import run
from ..module_utils.image import SLOW_SECONDS
from ..module_utils.state import WiretrainError
from ..plugin_utils.action import Action, Result, seal
from ..plugin_utils.collection import supervisor_archive


class ActionModule(Action):
    def perform(self, args: dict[str, Any]) -> Result:
        present_digest = args.pop("image_digest", None)
        if args.get("state", "present") != "present":
            return self.call("node", **args)
        settings = self.own_settings()
        login = {"username": settings.node_registry_username, "password": settings.node_registry_password}
        archive = None
        if settings.node_image_source == "controller":
            archive = self._ship(args["spec"]["image"], present_digest)
        return self.call(
            "node",
            **args,
            supervisor=base64.b64encode(supervisor_archive()).decode(),
            login=seal(login if login["username"] else {}),
            archive=archive,
        )

    def _ship(self, name: str, present_digest: str | None) -> str | None:
        image = engine.inspect("image", name)
        if image is None:
            raise WiretrainError(
                f"node_image_source is controller, but the controller's Docker has no {name}."
            )
        digest = engine.image_digest(image)
        if digest == present_digest:
            return None
        archive = Path(constants.DEFAULT_LOCAL_TMP, f"image-{digest}.tar")
        if self._task.check_mode:
            return archive.name
        with archive.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The first host's process saves it for all.
            if not archive.exists():
                run("docker", "save", f"--output={archive}", name, timeout=SLOW_SECONDS)
        return self.send(archive)
