"""The lab's one exception."""


class LabError(Exception):
    """Something the lab needs is missing or failed. The message is meant for the user."""
