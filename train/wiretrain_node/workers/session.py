"""What all of a launch's programs on one node share: the account, the environment and the log."""

from __future__ import annotations

import subprocess

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.jobs import JobRecord, Order
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_STATE, LaunchDir
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.workers import CHANNELS

from . import environment, usage
from .account import Account, proxy_passwords
from .commands import TORCHRUN, Program, warm_workers
from .journal import Journal
from .notifier import Notifier
from .standby import Standby

ROOM_FOR_TORCH = 1 << 30  # For each process that stands by, so that they take no memory that the job needs.


class Session:
    def __init__(self, order: Order, folder: LaunchDir, standby: Standby) -> None:
        self._order, self._launch, self._standby = order, order["launch"], standby
        stored = NODE_STATE.secrets.salvage()
        self.has_secrets, self._secrets = stored is not None, stored["secrets"] if stored else {}
        self.account = Account.of(order["user"])
        masked = [*self._secrets.values(), *proxy_passwords()]
        self.journal = Journal(folder, limit=self._launch["log_limit"], secrets=masked)

    def spawn(self, program: Program, attempt: int | None) -> subprocess.Popen[bytes]:
        env = {**self._environment(attempt, with_packages=program.with_packages), **program.env}
        if program.name == TORCHRUN:
            return self._standby.start(program, self.account, early=self._early_environment(), env=env)
        with CHANNELS.output(program.name).open("ab") as stream, program.feed.open("rb") as feed:
            return self.account.spawn(
                program.command, env=env, output=stream, folder=program.folder, feed=feed.fileno()
            )

    def notifier(self, record: JobRecord) -> Notifier | None:
        if "notify" not in self._launch:
            return None
        env = self._environment(None, with_packages=True)
        return Notifier(
            self._launch["notify"],
            record,
            self.account,
            env,
            lambda lines: self.journal.write("notify", lines),
        )

    def stand_by(self) -> None:
        """Have the next torchrun and its workers load now."""
        procs = self._launch["nodes"][self._order["host"]]["procs"]
        if procs and "shell" not in self._launch and usage.available_bytes() > (procs + 1) * ROOM_FOR_TORCH:
            self._standby.load(self.account, self._early_environment())
        else:
            self._standby.dismiss()

    def end(self, *, stands_by: bool) -> None:
        """Nothing stands by after job_setup, whose next run may change the torch that is loaded."""
        if stands_by and not self._launch["setup"]:
            self.stand_by()
        else:
            self._standby.dismiss()

    def _early_environment(self) -> dict[str, str]:
        env = environment.with_packages(environment.with_startup(self._order["env"]), self._launch)
        return {**env, **warm_workers(self._order)}

    def _environment(self, attempt: int | None, *, with_packages: bool) -> dict[str, str]:
        env = environment.for_attempt({**self._order["env"], **self._secrets}, self._launch, attempt)
        return environment.with_packages(env, self._launch) if with_packages else env
