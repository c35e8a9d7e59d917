"""What an island does next, from what it has and what the convener has said. Pure."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # The contract is not on the script's path.
    from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.rounds import Guidance, Stock

Duty = Literal["found", "apply", "borrow", "lend", "unlend", "enter", "fetch"]


def empty() -> Stock:
    return {"head": None, "ballot": None, "offer": None, "fetched": None, "lends": None, "missed": None}


def next_duty(stock: Stock, guidance: Guidance) -> Duty | None:
    head = guidance["head"]
    if stock["lends"] and not (guidance["lends"] and stock["lends"] == head):
        return "unlend"
    if head is None:
        return None
    if stock["head"] != head:
        if guidance["is_behind"]:
            return "borrow" if guidance["lender"] else None
        return "found" if guidance["founds"] else "apply" if _can_apply(stock, guidance) else None
    if guidance["lends"] and not stock["lends"]:
        return "lend"
    if guidance["ballot"] and stock["ballot"] != guidance["ballot"]:
        return "enter"
    return "fetch" if guidance["contributors"] is not None and stock["fetched"] is None else None


def owes_offer(stock: Stock, guidance: Guidance) -> bool:
    is_open = guidance["ballot"] is not None and guidance["contributors"] is None
    return is_open and stock["ballot"] == guidance["ballot"] and stock["offer"] is None


def is_in_step(stock: Stock, guidance: Guidance) -> bool:
    """Whether an island that has just heard this may give the job's result."""
    return guidance["is_quorate"] and stock["head"] is not None and not is_behind(stock, guidance)


def is_behind(stock: Stock, guidance: Guidance) -> bool:
    return stock["head"] is None or (guidance["is_behind"] and stock["head"] != guidance["head"])


def _can_apply(stock: Stock, guidance: Guidance) -> bool:
    """The stock may have changed since the convener saw it, on the word of an earlier convener."""
    head, commit = guidance["head"], guidance["commit"]
    return bool(head and commit and (stock["head"], stock["ballot"]) == (commit["parent"], head["ballot"]))
