"""Which hosts can reach each other, and how long a message takes."""

from collections import Counter

from wiretrain_node.mesh.paths import DEAD_SECONDS


class Network:
    def __init__(self, timeline, random):
        self._timeline, self._random = timeline, random
        self.cuts, self.slow = Counter(), Counter()  # By sender and receiver.
        self._reached_at = {}

    def carries(self, sender, receiver):
        return not (self.cuts and self.cuts[sender.name, receiver.name])

    def joins(self, one, other):
        """Whether a connection between the two makes progress now."""
        return one.runs and other.runs and self.carries(one, other) and self.carries(other, one)

    def delay(self, sender, receiver):
        return self._random.random() * (4 if self.slow and self.slow[sender.name, receiver.name] else 0.05)

    def pulse(self, host, peers):
        for peer in peers:
            if self.joins(host, peer):
                self._reached_at[host.name, peer.name] = self._timeline.now

    def out_of_reach(self, host, peers, seconds):
        since = self._timeline.now - max(seconds, DEAD_SECONDS)
        if host.booted_at > since:
            return []
        return [peer.name for peer in peers if self._reached_at.get((host.name, peer.name), 0) < since]
