"""Schedules in which an elastic job loses one host of three or more, most often its leader."""

from . import faults
from .schedule import Schedule


class LossSchedule(Schedule):
    sizes = (3, 3, 4, 5)

    def _plan_launch(self):
        launch = super()._plan_launch()
        if self.script and not self.script.resumes_on_other_hosts:
            self.script = self.untidy = None
        return launch | {"min_nodes": len(self.trainers) - 1, "max_restarts": 3}

    def _plan_faults(self, hosts):
        at, host = self.random.uniform(3, 12), self.random.choice(hosts)
        self.timeline.after(at, self._strike, faults.lose_one_host, host)
