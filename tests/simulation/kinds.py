from .islands import IslandSchedule
from .loss import LossSchedule
from .queueing import QueueSchedule
from .schedule import Schedule
from .sickness import SickSchedule

KINDS = {
    "faults": Schedule,
    "loss": LossSchedule,
    "sickness": SickSchedule,
    "queue": QueueSchedule,
    "islands": IslandSchedule,
}
