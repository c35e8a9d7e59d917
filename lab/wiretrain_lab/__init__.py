"""The lab: a sealed fleet of SSH hosts on this machine, each a container with its own Docker engine."""

from .debian import debian_repository, debian_rootfs
from .engine import Engine
from .errors import LabError
from .host import Host
from .lab import Lab
from .services import Services

__all__ = ["Engine", "Host", "Lab", "LabError", "Services", "debian_repository", "debian_rootfs"]
