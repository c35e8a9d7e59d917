"""The lab: a sealed fleet of SSH hosts on this machine, each a container with its own Docker engine."""

from .debian import debian_repository, debian_rootfs
from .engine import Engine
from .errors import LabError
from .host import Host
from .lab import Lab
from .link import Link
from .pod import Pod
from .router import Router
from .services import Services
from .site import Site
from .wiring import Wiring

__all__ = [
    "Engine",
    "Host",
    "Lab",
    "LabError",
    "Link",
    "Pod",
    "Router",
    "Services",
    "Site",
    "Wiring",
    "debian_repository",
    "debian_rootfs",
]
