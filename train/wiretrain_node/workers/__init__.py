"""The processes of a launch: their account, their commands, their pipes and the log.

`shim`, `sync` and `etcd` are programs that run as the workers' user, so that a job's files cannot trick root.
"""
