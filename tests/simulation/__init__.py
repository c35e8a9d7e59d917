"""The real leader, followers and snapshot rules, on stand-ins for the clock, the network and the disks.

Everything follows from one seed. `python -m tests.simulation SEED` prints what happened.
"""
