"""Running a launch.

`leader` and `follower` hold the rules, and `job` applies them in the right order. Those three do no I/O, so
the simulation runs them as they are. `driver` and `runner` supply the real network, disk and processes.
"""
