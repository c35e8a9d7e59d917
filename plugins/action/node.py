"""Gives the node module what only the controller has: the supervisor, the login and perhaps the image."""

from __future__ import annotations

import base64
import fcntl

from ..module_utils.commands import run
from ..module_utils.contract.errors import WiretrainError
from ..module_utils.contract.nodes import NodeOutcome
from ..module_utils.host import engine
from ..module_utils.host.image import SLOW_SECONDS
from ..plugin_utils.adapter import events
from ..plugin_utils.adapter.action import Action, Arguments, Result, seal, without
from ..plugin_utils.transfer.collection import supervisor_archive


class ActionModule(Action):
    def perform(self, args: Arguments) -> Result:
        present_digest = args.get("image_digest")
        args = without(args, "image_digest")
        if args.get("state", "present") != "present":
            outcome = self.call("node", NodeOutcome, **args)
            events.warn([f"{self.host}: {notice}" for notice in outcome["notices"]])
            return outcome
        settings = self.own_settings()
        login = {"username": settings.node_registry_username, "password": settings.node_registry_password}
        archive = None
        if settings.node_image_source == "controller" and not args["spec"].get("is_direct"):
            archive = self._ship(args["spec"]["image"], present_digest)
        outcome = self.call(
            "node",
            NodeOutcome,
            **args,
            supervisor=base64.b64encode(supervisor_archive()).decode(),
            login=seal(login if login["username"] else {}),
            archive=archive,
        )
        self.record.nodes[self.host].write(
            NodeOutcome(changed=outcome["changed"], changes=outcome["changes"], notices=outcome["notices"])
        )
        return outcome

    def _ship(self, name: str, present_digest: str | None) -> str | None:
        image = engine.inspect("image", name)
        if image is None:
            raise WiretrainError(
                f"node_image_source is controller, but the controller's Docker has no {name}."
            )
        digest = engine.image_digest(image)
        if digest == present_digest:
            return None
        archive = self.scratch / f"image-{digest}.tar"
        if self.check_mode:
            return archive.name
        with archive.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The first host's process saves it for all.
            if not archive.exists():
                run("docker", "save", f"--output={archive}", name, timeout=SLOW_SECONDS)
        return self.send(archive)
