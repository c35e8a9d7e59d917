"""Runs one of the collection's playbooks through ansible-runner, and leaves nothing of it on disk."""

from __future__ import annotations

import os
import shlex
import signal
import socketserver
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, cast

import ansible_runner
import click

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import (
    LISTENER,
    REDRAWS,
    Notice,
    Published,
)
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.schema import parse

from .options import Target

Event = Mapping[str, Any]  # As ansible-runner makes it.

# ssh's question about a new host key would be hidden, so it is declined. `wiretrain init` shows the key.
UNKNOWN_HOST_KEY = {r"continue connecting \(yes/no.*\?\s*$": "no"}


class Observer(Protocol):
    @property
    def redraws(self) -> bool: ...

    def on_ansible(self, event: Event) -> None: ...

    def on_message(self, message: Notice) -> None:
        """A note, a warning or a piece of log from one of the collection's actions."""


def run_playbook(name: str, target: Target, observer: Observer, *, enough: str = "") -> Published:
    """Return what the playbook has published. Exits if it fails, unless it has published `enough`."""
    run = _Run(observer, verbose=target.verbosity > 0)
    with (
        tempfile.TemporaryDirectory(prefix="wiretrain-") as folder,
        run.listening(Path(folder, "events")) as socket,
    ):
        with run.interruptible():
            runner = ansible_runner.run(
                playbook=f"wiretrain.fleet.{name}",
                cmdline=shlex.join([*target.project_arguments, *target.arguments]),
                verbosity=target.verbosity,
                private_data_dir=folder,
                project_dir=os.getcwd(),
                envvars={
                    "ANSIBLE_HOST_KEY_CHECKING": "True",  # ansible-runner turns it off otherwise.
                    "ANSIBLE_NOCOLOR": "True",
                    "PATH": os.pathsep.join(
                        [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
                    ),
                    # ansible-core 2.19 imports DSA from cryptography, which would warn in every run.
                    "PYTHONWARNINGS": "ignore:DSA is deprecated",
                    LISTENER: str(socket),
                    **({REDRAWS: "1"} if observer.redraws else {}),
                },
                passwords={**UNKNOWN_HOST_KEY, **target.answers},
                settings={"suppress_output_file": True, "pexpect_timeout": 0.5},
                suppress_env_files=True,
                fact_cache_type=None,
                quiet=True,
                event_handler=run.on_event,
                status_handler=_forget_command,
                cancel_callback=lambda: run.must_kill,
            )
        if run.interrupted:
            raise KeyboardInterrupt
    if runner.rc and enough not in run.published:
        sys.exit(runner.rc)
    return run.published


def _forget_command(status: Event, runner_config: Any) -> None:
    """ansible-runner writes down the command line and the whole environment just before it starts."""
    Path(runner_config.artifact_dir, "command").unlink(missing_ok=True)


class _Run:
    def __init__(self, observer: Observer, *, verbose: bool) -> None:
        self.published = Published()
        self.interrupted = self.must_kill = False
        self._observer, self._verbose = observer, verbose
        self._pid: int | None = None

    def on_event(self, event: Event) -> bool:
        if event["event"] == "playbook_on_start":
            self._pid = event["pid"]
        elif event["event"] == "playbook_on_stats":
            self.published = cast(Published, event["event_data"].get("artifact_data", {}))
        if self._verbose and event.get("stdout"):
            click.echo(event["stdout"], err=True)
        elif not self.interrupted:
            self._observer.on_ansible(event)
        return False  # Store no event.

    def interrupt(self) -> None:
        """Let Ansible end its workers. ansible-runner's own way, SIGKILL, would orphan them."""
        self.must_kill = self.interrupted or self._pid is None
        self.interrupted = True
        if self._pid is not None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGINT)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        before = {number: signal.signal(number, lambda *_: self.interrupt()) for number in signals}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def listening(self, path: Path) -> Iterator[Path]:
        """Ansible's callbacks say nothing during a task, so the actions report to this socket."""
        run = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                try:
                    run._observer.on_message(parse(Notice, self.rfile.readline()))
                except BrokenPipeError:  # As in `wiretrain logs -f | head`.
                    run.interrupt()

        class Server(socketserver.UnixStreamServer):
            request_queue_size = 1024

        with Server(str(path), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            try:
                yield path
            finally:
                server.shutdown()
