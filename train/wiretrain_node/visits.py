"""What the host runs in a node besides its supervisor."""

from __future__ import annotations

import os
import sys

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.mesh import own_interface
from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.state import NODE_DATA, NODE_STATE

from .mesh import device, firewall
from .workers.account import Account, allow_many_files
from .workers.environment import with_packages


def enter() -> None:
    """`exec USER COMMAND...` runs a command as a worker would, but without the job's secrets."""
    account = Account.of(sys.argv[2])
    account.own(NODE_DATA.home)
    order = NODE_STATE.order.salvage()
    folder = NODE_DATA.current_src if NODE_DATA.current_src.exists() else NODE_DATA.home
    environment = {**account.environment(), "PWD": str(folder)}
    if order:
        environment.update(with_packages(order["env"], order["launch"]))
    allow_many_files()
    account.become()
    os.chdir(folder)
    try:
        os.execvpe(sys.argv[3], sys.argv[3:], environment)
    except OSError as error:
        print(f"{sys.argv[3]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


def try_out() -> None:
    """`try-out COMMAND...` sets up a firewall and a tunnel without key or peers, then runs the command."""
    try:
        membership = NODE_STATE.members.require()
        firewall.apply(membership)
        device.ensure(own_interface(membership), mtu=membership["table"]["mtu"])
    except WiretrainError as error:
        sys.exit(str(error))
    os.execvp(sys.argv[2], sys.argv[2:])
