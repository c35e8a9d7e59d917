"""A stand-in for the part of torchrun that the supervisor configures."""


class LocalElasticAgent:
    def __init__(self, exit_barrier_timeout=300):
        pass
