"""The decisions about a launch: who leads it, when it restarts and how it ends.

Nothing here does I/O, and time is an argument, so the simulation runs this code as it is.
"""
