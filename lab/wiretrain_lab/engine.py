"""A Docker engine on this machine, driven through the docker command."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from .commands import run
from .tools import find_program

# On everything that the lab creates in an engine. For containers and networks, its value is the lab's folder.
LABEL = "wiretrain.lab"


@dataclass(frozen=True)
class Engine:
    url: str | None = None  # None is the engine that the user's docker command already talks to.

    @property
    def env(self) -> dict[str, str]:
        """The variables to add to a Docker client's environment so that it talks to this engine."""
        return {"DOCKER_HOST": self.url} if self.url else {}

    @property
    def command(self) -> list[str]:
        return ["docker", "--host", self.url] if self.url else ["docker"]

    def docker(
        self,
        *args: str | Path,
        check: bool = True,
        input: str | bytes | None = None,
        timeout: float | None = 600,
    ) -> subprocess.CompletedProcess[str]:
        return run([*self.command, *args], check=check, input=input, timeout=timeout)

    def answers(self) -> bool:
        return bool(find_program("docker")) and self.docker("version", check=False).returncode == 0

    def inspect(self, kind: str, name: str, template: str = "{{.Id}}") -> str | None:
        """One detail of a container, image or network, or None if there is no such object."""
        result = self.docker(kind, "inspect", "--format", template, name, check=False)
        return None if result.returncode else result.stdout.strip()

    def containers(self, label: str, template: str) -> list[str]:
        """One detail of each container, running or not, that has the label."""
        return self.docker("ps", "--all", f"--filter=label={label}", "--format", template).stdout.splitlines()

    def remove(self, label: str) -> None:
        """Remove the containers that have the label, with their disks, and then the networks."""
        if containers := self.containers(label, "{{.ID}}"):
            self.docker("rm", "--force", "--volumes", *containers)
        if networks := self.docker("network", "ls", "--quiet", f"--filter=label={label}").stdout.split():
            self.docker("network", "rm", *networks)
