"""What hosts, routers and the services container have in common: a container that behaves like a machine."""

import io
import subprocess
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cache import digest
from .engine import Engine
from .errors import LabError
from .names import DOMAIN
from .network import DEFAULT_MTU, Network
from .recipes import MACHINE
from .waiting import became_true

FILES = Path(__file__).parent / "files"
RECIPE_LABEL = "wiretrain.lab.recipe"
BOOT_TIMEOUT = 90
SHUTDOWN_TIMEOUT = 30
SPARE_ADDRESSES = range(10, 100)

# What an engine needs to run inside a container. --privileged would hide a node's missing capability, and
# fails on machines that lack one of their own.
NESTING = (
    *(f"--cap-add={capability}" for capability in ("SYS_ADMIN", "NET_ADMIN", "SYS_PTRACE")),
    *(f"--security-opt={guard}=unconfined" for guard in ("seccomp", "apparmor", "systempaths")),
    "--device=/dev/net/tun",
    "--env=container=docker",  # Tells the inner engine to leave AppArmor alone.
)


@dataclass(frozen=True)
class Place:
    """Where a lab's machines stand."""

    engine: Engine
    network: Network
    label: str

    @property
    def resolver(self) -> str:
        """The address of the services container."""
        return self.network.address(2)

    def free_addresses(self, count: int) -> list[str]:
        """Addresses that no machine has. It asks the machines, as the engine knows only their first ones."""
        taken = {
            address
            for container in self.engine.containers(self.label, "{{.ID}}")
            for address in self.engine.docker("exec", container, "hostname", "-I", check=False).stdout.split()
        }
        free = [address for address in map(self.network.address, SPARE_ADDRESSES) if address not in taken]
        if len(free) < count:
            raise LabError(f"The lab has {len(free)} free addresses, and needs {count}.")
        return free[:count]


@dataclass(frozen=True)
class Machine(ABC):
    place: Place
    name: str
    address: str

    @property
    def container(self) -> str:
        """The container's name in the outer engine."""
        return f"{self.place.network.name}-{self.name}"

    @property
    def fqdn(self) -> str:
        return f"{self.name}.{DOMAIN}"

    def run(
        self, command: str, check: bool = True, input: str | bytes | None = None, timeout: float | None = 120
    ) -> subprocess.CompletedProcess[str]:
        """Run a bash command as root. With `check`, a failure is a LabError that quotes the output."""
        return self.place.engine.docker(*self._exec(command), check=check, input=input, timeout=timeout)

    def popen(self, command: str, **options: Any) -> subprocess.Popen[Any]:
        """Start a bash command as root, with subprocess.Popen's options.

        Signals reach only the docker client, so give the command an end of its own, such as `timeout`.
        """
        options = {"stdin": subprocess.DEVNULL, "text": True, **options}
        return subprocess.Popen([*self.place.engine.command, *self._exec(command)], **options)

    def put(self, path: str, data: str | bytes, mode: int = 0o644) -> None:
        """Write a file that root owns, and any folders that lead to it."""
        install = ["install", "-D", f"--mode={mode:o}", "/dev/stdin", path]
        self.place.engine.docker("exec", "--interactive", self.container, *install, input=data)

    @contextmanager
    def changed(self, change: str, undo: str) -> Iterator[None]:
        """Change the machine's network with one bash script, and undo that with another on exit."""
        self.run(f"set -e; {change.strip()}")
        boot = self._started_at()
        try:
            yield
        finally:
            if self._started_at() == boot:  # Network settings do not outlast a shutdown.
                self.run(f"set -e; {undo.strip()}")

    def start(self) -> None:
        """Switch the machine on, unless it is, and wait until it serves."""
        self.place.engine.docker("start", self.container)
        self._wait_until_ready()

    def stop(self) -> None:
        """Shut the machine down in good order."""
        self.place.engine.docker("stop", self.container)

    def kill(self) -> None:
        """Cut the machine's power."""
        self.place.engine.docker("kill", self.container)

    def reboot(self) -> None:
        self.place.engine.docker("restart", self.container)
        self._wait_until_ready()

    def ensure(self) -> None:
        """Start the machine, after creating it if it is missing or was made to another recipe."""
        options = [*self._common_options(), *self._options()]
        files = bundled_files("common") | self._files()
        recipe = digest(self._image, options, files)
        engine = self.place.engine
        if (
            engine.inspect("container", self.container, f'{{{{index .Config.Labels "{RECIPE_LABEL}"}}}}')
            != recipe
        ):
            self._remove()
            # The final name comes last, so that an interrupted run leaves nothing that looks complete.
            label = f"--label={RECIPE_LABEL}={recipe}"
            created = engine.docker("create", *options, label, self._image, "lab-boot").stdout.strip()
            engine.docker("cp", "-", f"{created}:/", input=_archive(files))
            engine.docker("rename", created, self.container)
        self.start()

    @property
    def _image(self) -> str:
        return MACHINE.tag

    @abstractmethod
    def _options(self) -> list[str]:
        """Arguments for `docker create`."""

    @abstractmethod
    def _files(self) -> dict[str, bytes]:
        """Files to lay over the image, by their path from the root. One must be the program lab-boot."""

    @abstractmethod
    def _is_ready(self) -> bool: ...

    def _common_options(self) -> list[str]:
        return [
            *(f"--label={self.place.label}", f"--hostname={self.name}"),
            *(f"--network={self.place.network.name}", f"--ip={self.address}", "--cap-add=NET_ADMIN"),
            *(f"--dns={self.place.resolver}", f"--env=LAB_RESOLVER={self.place.resolver}"),
            f"--env=LAB_DEFAULT_MTU={DEFAULT_MTU}",
            *("--init", "--tmpfs=/run:exec,mode=755", f"--stop-timeout={SHUTDOWN_TIMEOUT}"),
        ]

    def _exec(self, command: str) -> list[str]:
        return ["exec", "--interactive", self.container, "bash", "-c", command]

    def _started_at(self) -> str | None:
        template = "{{if .State.Running}}{{.State.StartedAt}}{{end}}"
        return self.place.engine.inspect("container", self.container, template)

    def _remove(self) -> None:
        self.place.engine.docker("rm", "--force", "--volumes", self.container, check=False)

    def _wait_until_ready(self) -> None:
        def has_exited() -> bool:
            return self.place.engine.inspect("container", self.container, "{{.State.Running}}") != "true"

        settled = became_true(lambda: self._is_ready() or has_exited(), within=BOOT_TIMEOUT)
        if not settled or has_exited():
            problem = "stopped while it booted" if settled else f"did not answer within {BOOT_TIMEOUT} s"
            console = self.place.engine.docker("logs", "--tail=20", self.container, check=False)
            raise LabError(f"{self.name} ({self.address}) {problem}:\n{console.stdout}{console.stderr}")


def bundled_files(kind: str) -> dict[str, bytes]:
    """The files that ship in files/<kind>, by their path from there."""
    root = FILES / kind
    return {
        str(path.relative_to(root)): path.read_bytes() for path in sorted(root.rglob("*")) if path.is_file()
    }


def _archive(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, content in files.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(content)
            entry.mode = 0o755 if content.startswith(b"#!") else 0o644  # Installers may drop file modes.
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
