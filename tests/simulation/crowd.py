"""Schedules with two workers on each host, which reach a step in either order and share its folder."""

from . import faults
from .schedule import Schedule


class CrowdSchedule(Schedule):
    sizes, procs = (2, 2, 3), 2

    def _plan_faults(self, hosts):
        """Half of them only kill workers, which must cost no save that a step has followed."""
        super()._plan_faults(hosts, self.random.choice((faults.FAULTS, [faults.kill_worker])))
