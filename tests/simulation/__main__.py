import sys

from .kinds import KINDS

KINDS[next(iter(sys.argv[2:]), "faults")](int(sys.argv[1]), trace=print).play()
