"""The doctor's findings as text and as a heat map."""

from __future__ import annotations

import math
from importlib.util import find_spec
from pathlib import Path

from ...module_utils.contract.published import Diagnosis, LinkReport, NodeReport
from .overview import Table, plain

LARGEST_MATRIX = 8
LISTED_LINKS = 12
LARGEST_LABELLED_MAP = 16


def text(document: Diagnosis) -> str:
    lines = [_links(document), "", _nodes(document["nodes"]), ""]
    if (reduced := document["all_reduce"]) is None:
        lines.append("All-reduce: not run.")
    elif reduced["ok"]:
        lines.append(f"All-reduce of 1 MiB among {reduced['workers']} worker(s): {reduced['seconds']:.2f} s.")
    if estimate := document["estimate"]:
        lines.append(
            f"One exchange of {estimate['parameters']:,} fp32 gradients would take about "
            f"{estimate['seconds']:.1f} s, at the pace of {' -> '.join(estimate['slowest'])}."
        )
    if recommendation := document["recommendation"]:
        lines.append(recommendation["reason"])
    lines += [f"{found['severity'].upper()} {found['message']}" for found in document["problems"]]
    return plain(lines if document["problems"] else [*lines, "No problems found."])


def draw(document: Diagnosis, path: Path) -> bool:
    """Return whether there was something to draw, and matplotlib to draw it."""
    path.unlink(missing_ok=True)
    if not document["links"] or find_spec("matplotlib") is None:
        return False
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    hosts = {node["host"]: index for index, node in enumerate(document["nodes"])}
    rates = [[math.nan] * len(hosts) for _ in hosts]
    for link in document["links"]:
        rates[hosts[link["from"]]][hosts[link["to"]]] = link["mbit_s"] or math.nan
    known = [link["mbit_s"] for link in document["links"] if link["mbit_s"]] or [1]
    # The scale spans at least a factor of ten, so that similar links get similar colours.
    scale = LogNorm(min(*known, max(known) / 10), max(known))
    side = min(2 + 1.15 * len(hosts), 20)
    figure = Figure(figsize=(side + 1.5, side), layout="constrained")
    axes = figure.subplots()
    axes.set(title="Links", xlabel="To", ylabel="From", facecolor="#eeeeee")
    figure.colorbar(axes.imshow(rates, norm=scale), label="Mbit/s", shrink=0.8, format="%g")
    if len(hosts) <= LARGEST_LABELLED_MAP:
        axes.set_xticks(range(len(hosts)), list(hosts), rotation=30, ha="right", parse_math=False)
        axes.set_yticks(range(len(hosts)), list(hosts), parse_math=False)
        for link in document["links"]:
            dark = link["mbit_s"] and scale(link["mbit_s"]) < 0.6
            axes.text(
                *(hosts[link["to"]], hosts[link["from"]], "\n".join(_words(link))),
                color=("white" if dark else "black") if link["ok"] else "#c00000",
                ha="center",
                va="center",
                fontsize=8,
                parse_math=False,
            )
    figure.savefig(path, dpi=130)
    return True


def _words(link: LinkReport) -> list[str]:
    if not link["ok"]:
        return ["FAILED", link["path"].replace("none", "no path")]
    rate = [f"{link['mbit_s']:.{0 if link['mbit_s'] >= 10 else 1}f} Mbit/s"] if link["mbit_s"] else []
    path = f"via {link['relay']}" if link["relay"] else link["path"]
    return [path, *rate, f"{link['rtt_ms']:.1f} ms", *[f"MTU {link['mtu']}"] * bool(link["mtu"])]


def _links(document: Diagnosis) -> Table | str:
    hosts, links = [node["host"] for node in document["nodes"]], document["links"]
    if not links:
        return "No link was tested."
    if len(hosts) > LARGEST_MATRIX:
        worst = sorted(links, key=lambda link: (link["ok"], link["mbit_s"] or 0))[:LISTED_LINKS]
        rows = [[f"{link['from']} -> {link['to']}", ", ".join(_words(link))] for link in worst]
        return Table((f"The worst of {len(links)} links:", ""), rows)
    cells = {(link["from"], link["to"]): _words(link) for link in links}
    rows = []
    for host in hosts:
        columns = [[host], *(cells.get((host, peer), ["-"]) for peer in hosts)]
        rows += [[" ".join(words[line : line + 2]) for words in columns] for line in (0, 2)]
    return Table(["from \\ to", *hosts], rows)


def _nodes(nodes: list[NodeReport]) -> Table:
    rows = []
    for node in nodes:
        software = node["wireguard"], node["gpus"], node["torch"], node["nccl"]
        free = (
            size and f"{size / 2**30:.1f} GiB" for size in (node["shm_free_bytes"], node["disk_free_bytes"])
        )
        clock = None if node["clock_ahead_s"] is None else f"{node['clock_ahead_s']:+.2f} s"
        rows.append([node["host"], *software, *free, clock])
    return Table(("node", "WireGuard", "GPUs", "torch", "NCCL", "shm free", "disk free", "clock"), rows)
