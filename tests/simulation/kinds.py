from .crowd import CrowdSchedule
from .islands import IslandSchedule
from .loss import LossSchedule
from .queueing import QueueSchedule
from .schedule import Schedule
from .sickness import SickSchedule

KINDS = {
    "faults": Schedule,
    "crowd": CrowdSchedule,
    "loss": LossSchedule,
    "sickness": SickSchedule,
    "queue": QueueSchedule,
    "islands": IslandSchedule,
}
