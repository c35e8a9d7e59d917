"""Shows a playbook's progress: a live table of hosts on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Self

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Column, Table
from rich.text import Text

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.published import Notice
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.report import overview

from .loglines import Line, parse
from .playbook import Event

ROWS = 12
# These run once for the whole fleet, on whichever host comes first.
FLEET_ACTIONS = ("wiretrain.fleet.plan", "ansible.builtin.fail")
SELF_TELLING = (
    "wiretrain.fleet.job",
    "wiretrain.fleet.fetch",
    "wiretrain.fleet.dataset",
    "wiretrain.fleet.clean",
)
MARKS = {"ok": Text("✓", "green"), "failed": Text("✗", "red")}
# Blank lines, the prompts that are answered for the user, and what Ansible says of each host's Python.
NOISE = re.compile(r"\s*((Vault|BECOME|SSH) password[^:]*:\s*|.*using the discovered Python interpreter.*)*")
HOST_KEY_HINT = "Check its fingerprint and approve it with `wiretrain init` or ssh."


def print_blocks(blocks: Iterable[overview.Block]) -> None:
    def text(value: object) -> Text:
        return Text(overview.cell(value), value.colour if isinstance(value, overview.Coloured) else "")

    console = Console(width=None if sys.stdout.isatty() else 1000)  # In a pipe, a row stays on one line.
    for block in blocks:
        if isinstance(block, overview.Table):
            columns = (Column(header, overflow="fold") for header in block.headers)
            table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
            for row in block.rows:
                table.add_row(*map(text, row))
            console.print(table)
        else:
            console.print(text(block), soft_wrap=True)  # A command in a remedy must survive copying.


class Quiet:
    """Shows only what goes wrong, on standard error."""

    redraws = False

    def __init__(self) -> None:
        self.errors = Console(stderr=True, soft_wrap=True)

    def on_ansible(self, event: Event) -> None:
        kind, data = event["event"], event.get("event_data", {})
        if kind == "runner_on_unreachable":
            reason = str(data["res"].get("msg", "a host outside --limit did not answer")).strip()
            hint = f" {HOST_KEY_HINT}" if "Host key verification failed" in reason else ""
            self.errors.print(Text(f"{data['host']}: unreachable. {reason}{hint}", "red"))
        elif kind == "runner_on_failed" and not data.get("ignore_errors"):
            result = data["res"] or {}
            reason = "\n".join(
                str(result[key]).strip() for key in ("msg", "stderr", "module_stderr") if result.get(key)
            )
            prefix = "" if data["task_action"] in FLEET_ACTIONS else f"{data['host']}: "
            self.errors.print(Text(prefix + reason, "red"))
        elif kind in ("verbose", "error", "warning") and not NOISE.fullmatch(event["stdout"]):
            self.errors.print(Text.from_ansi(event["stdout"].strip(), style="yellow"))

    def on_message(self, message: Notice) -> None:
        if message["kind"] == "warning":
            self.errors.print(Text(f"Warning: {message['text']}", "yellow"))


class Progress(Quiet):
    def __init__(self, *, show_diffs: bool) -> None:
        super().__init__()
        self._console = Console(soft_wrap=True)
        self.redraws = self._console.is_terminal
        self._bars: dict[str, list[Line]] = {}
        self._announced: set[str] = set()
        self._show_diffs = show_diffs
        self._hosts: dict[str, tuple[str, str]] = {}  # State and task.
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(
            console=self._console, get_renderable=self._table, transient=True, refresh_per_second=8
        )
        if self._console.is_terminal and self.errors.is_terminal:
            self.errors = self._console  # On another console, the live table would overwrite them.

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def on_ansible(self, event: Event) -> None:
        super().on_ansible(event)
        kind, data = event["event"], event.get("event_data", {})
        if kind == "runner_on_file_diff":
            self._console.print(Text.from_ansi(event["stdout"].strip()))
        if "host" not in data or data.get("task_action") in FLEET_ACTIONS:
            return
        host, task = data["host"], data.get("task", "")
        if kind == "runner_on_start":
            self._hosts[host] = ("working", task)
        elif kind in ("runner_on_failed", "runner_on_unreachable"):
            self._hosts[host] = ("failed", task)
        elif kind in ("runner_on_ok", "runner_on_skipped"):
            self._hosts[host] = ("ok", task)
            changed = kind == "runner_on_ok" and data["res"].get("changed")
            changed = changed and data["task_action"] not in SELF_TELLING
            if changed and self._show_diffs:
                self._console.print(Text(f"{host}: {task}: changed"))
            elif changed and not self.redraws and task not in self._announced:
                self._announced.add(task)
                self._console.print(Text(f"{task}: changed"))

    def on_message(self, message: Notice) -> None:
        super().on_message(message)
        if message["kind"] == "note":
            self._console.print(Text(message["text"], "" if "\n" in message["text"] else "bold"))
        elif message["kind"] == "bars":
            self._bars = {
                **self._bars,
                message["host"]: parse(message["host"], message["text"]) if message["text"] else [],
            }
        elif message["kind"] == "log":
            lines = parse(message["host"], message["text"])
            if self._console.is_terminal:
                self._console.print(Text.from_ansi("\n".join(line.styled() for line in lines)))
            else:
                print("\n".join(line.plain() for line in lines), flush=True)

    def _table(self) -> RenderableType:
        hosts = list(self._hosts.items())
        if len(hosts) > ROWS:
            hosts.sort(key=lambda item: ("failed", "working", "ok").index(item[1][0]))
        table = Table.grid(padding=(0, 1))
        for host, (state, task) in hosts[:ROWS]:
            table.add_row(MARKS.get(state, self._spinner), Text(host, "bold"), Text(task, "dim"))
        if rest := Counter(state for _, (state, _) in hosts[ROWS:]):
            table.add_row("", "more", ", ".join(f"{count} {state}" for state, count in rest.items()))
        bars = [
            Text.from_ansi(line.styled(), no_wrap=True) for lines in self._bars.values() for line in lines
        ]
        for bar in bars:
            bar.truncate(self._console.width, overflow="ellipsis")
        return Group(*bars[:ROWS], table)
