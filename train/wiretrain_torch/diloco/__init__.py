"""DiLoCo (Douillard et al., 2023): hosts train apart, and now and then take one outer step together.

`outer` holds the shared weights and takes that step. `rounds` drives it among the hosts of one torch world,
for the helper and job_compression. Islands, which come and go, drive it as their round coordinator says.
"""

from .helper import DiLoCo

__all__ = ["DiLoCo"]
