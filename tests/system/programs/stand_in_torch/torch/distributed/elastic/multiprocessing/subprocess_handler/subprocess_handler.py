"""A stand-in for the part of torchrun that starts one worker."""

import subprocess


class SubprocessHandler:
    def __init__(self, args, env):
        self.proc = self._popen(args, env)

    def _popen(self, args, env):
        return subprocess.Popen(args, env=env)
