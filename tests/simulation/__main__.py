import sys

from .schedule import Schedule

Schedule(int(sys.argv[1]), trace=print).play()
