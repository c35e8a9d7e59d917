"""The workers' account: its name, groups and environment, and the processes that run as it."""

from __future__ import annotations

import ctypes
import grp
import os
import pwd
import re
import resource
import stat
import subprocess
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.nodes import Login
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA, NODE_STATE

NAME = "wiretrain"
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38
# Processes of the workers' user that are no part of the job, such as a notification. Nor are their children.
OUTSIDERS: set[int] = set()
SPAWNING = threading.Lock()  # Held from the start of such a process until it is listed.
NAMING = threading.Lock()


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int

    @classmethod
    def of(cls, user: str) -> Account:
        return cls(*map(int, user.split(":")))

    def name(self) -> str:
        """Give the numbers names if the container has none for them; getpass and torch.compile need one."""
        uid, gid = self.uid, self.gid
        with NAMING:
            if gid not in {group.gr_gid for group in grp.getgrall()}:
                with open("/etc/group", "a") as groups:
                    groups.write(f"{NAME}{gid}:x:{gid}:\n")
            if uid not in {account.pw_uid for account in pwd.getpwall()}:
                with open("/etc/passwd", "a") as accounts:
                    accounts.write(f"{NAME}{uid}:x:{uid}:{gid}::{NODE_DATA.home}:/bin/sh\n")
            return pwd.getpwuid(uid).pw_name

    def groups(self) -> list[int]:
        """Those of the SSH user, and the one to which some distributions open the GPUs, such as video."""
        of_gpus = {device.stat().st_gid for device in Path("/dev").glob("nvidia*")}
        return sorted(of_gpus.union(_login()["groups"]) - {0})

    def environment(self) -> dict[str, str]:
        name = self.name()
        return {
            **proxies(),
            **os.environ,
            "HOME": str(NODE_DATA.home),
            "USER": name,
            "LOGNAME": name,
            "PWD": str(NODE_DATA.current_src),
        }

    def spawn(
        self,
        command: list[str],
        *,
        env: Mapping[str, str],
        output: IO[bytes] | int,
        folder: Path = Path("/"),
        feed: int = subprocess.DEVNULL,
    ) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            command,
            cwd=folder,
            env={**self.environment(), **env},
            stdin=feed,
            stdout=output,
            stderr=subprocess.STDOUT,
            user=self.uid,
            group=self.gid,
            extra_groups=self.groups(),
            start_new_session=True,
        )

    def become(self) -> None:
        forbid_new_privileges()
        os.setgroups(self.groups())
        os.setgid(self.gid)
        os.setuid(self.uid)

    def own(self, folder: Path) -> None:
        """Create the folder, or hand it over after node_user has changed or the job has locked itself out."""
        folder.mkdir(parents=True, exist_ok=True)
        if (mode := folder.stat().st_mode) & stat.S_IRWXU != stat.S_IRWXU:
            folder.chmod(mode | stat.S_IRWXU)
        if (folder.stat().st_uid, folder.stat().st_gid) != (self.uid, self.gid):
            for _, folders, files, descriptor in os.fwalk(folder):
                for name in folders + files:
                    os.chown(name, self.uid, self.gid, dir_fd=descriptor, follow_symlinks=False)
            os.chown(folder, self.uid, self.gid)

    def processes(self, *, spare: Collection[int]) -> list[int]:
        """The job's live processes. Reaps the dead ones that were orphaned, all but `spare`."""
        table = {pid: (parent, uid, state) for pid, parent, uid, state in _process_table()}
        with SPAWNING:
            table = {pid: entry for pid, entry in table.items() if pid not in OUTSIDERS}
        found = []
        for pid, (parent, uid, state) in table.items():
            ancestor = parent
            while ancestor in table and ancestor != os.getpid():
                ancestor = table[ancestor][0]
            if uid != self.uid or ancestor != os.getpid():
                continue
            if state != "Z":
                found.append(pid)
            elif parent == os.getpid() and pid not in spare:
                os.waitpid(pid, os.WNOHANG)
        return found


def _login() -> Login:
    return NODE_STATE.login.salvage() or Login(groups=[], proxies={})


def proxies() -> dict[str, str]:
    """The host's, but not for the mesh. Few programs understand a range in no_proxy."""
    found = _login()["proxies"]
    if found and (membership := NODE_STATE.members.salvage()):
        names = (
            name for m in membership["table"]["members"].values() for name in (m["address"], m["hostname"])
        )
        found["no_proxy"] = found["NO_PROXY"] = ",".join([found["no_proxy"], *names])
    return found


def proxy_passwords() -> list[str]:
    return [found[1] for url in proxies().values() if (found := re.search(r"://[^:/]*:(.+)@", url))]


def allow_many_files() -> None:
    """DataLoader workers pass each tensor as an open file, and Docker 29 starts a container with 1024."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # The kernel's own limit has been lowered since.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def adopt_orphans() -> None:
    """Keep every process that a job starts among our descendants, so that a stop finds daemons too."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def forbid_new_privileges() -> None:
    """As Docker does for a container: no setuid program, such as sudo, works in what this process starts."""
    ctypes.CDLL(None).prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def children() -> list[int]:
    return [pid for pid, parent, _, _ in _process_table() if parent == os.getpid()]


def _process_table() -> Iterator[tuple[int, int, int, str]]:
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            text = (path / "status").read_text(errors="replace")
            fields = {
                key: value.split() for key, _, value in (line.partition(":") for line in text.split("\n"))
            }
            # A process whose main thread has exited shows as a zombie, while its other threads run on.
            state = "S" if int(fields["Threads"][0]) > 1 else fields["State"][0]
            yield int(path.name), int(fields["PPid"][0]), int(fields["Uid"][0]), state
