"""What a pod's host modules, its supervisor and its peers agree on.

A pod is a host that is itself a container. Its peers log in to its own sshd, to an account whose keys can do
nothing but carry streams between two Unix sockets.
"""

from pathlib import Path
from typing import Optional, TypedDict

# No one else has these ids, so all of their processes are wiretrain's to end.
WORKERS_ID, PEERS_ID = 61001, 61002
PEERS_ACCOUNT = "wiretrain-peers"

SOCKETS = Path("/run/wiretrain-ssh")
SUPERVISOR_SOCKET = SOCKETS / "supervisor"  # On each node, where streams from SSH arrive.
INBOUND = SOCKETS / "in"  # On a pod, sshd's sockets that lead back to the peers which have logged in.
OUTBOUND = SOCKETS / "out"  # ssh's sockets that lead to pods.

TAKEN = (
    "/job or /wiretrain exists, and is not this mesh's. A pod can be in one mesh. Tear the other down, or "
    "move that folder away."
)
GREETING = "wiretrain is listening"
SILENT_SECONDS = 20  # After this long without a line from its peer, a login ends.


class Pod(TypedDict):
    """What the survey finds."""

    host_keys: list[str]
    is_taken: bool
    volume: Optional[str]  # The provider's, which outlives the pod's own disk.
    ssh_port: Optional[int]  # As the controller dials it. The action plugin adds that.
