from .islands import IslandSchedule
from .queueing import QueueSchedule
from .schedule import Schedule
from .sickness import SickSchedule

KINDS = {"faults": Schedule, "sickness": SickSchedule, "queue": QueueSchedule, "islands": IslandSchedule}
