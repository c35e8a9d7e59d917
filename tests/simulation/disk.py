"""A stand-in for a node's checkpoint folder and snapshot store. It can fill up, and lose power."""

import errno
from itertools import count
from typing import NamedTuple

from wiretrain_node.checkpoints.disk import Look
from wiretrain_node.checkpoints.layouts import parents

WHOLE_BYTES = 100


class PowerCut(BaseException):
    """Ends whatever the host was doing, as no code of the product can catch it."""


class Content(NamedTuple):
    step: int
    ranks: int  # How many took part in the save.
    size: int = WHOLE_BYTES

    @property
    def is_whole(self):
        return self.size == WHOLE_BYTES

    @property
    def digest(self):
        return "-".join(map(str, self))

    @classmethod
    def of(cls, digest):
        return cls(*map(int, digest.split("-")))


class StandInDisk:
    def __init__(self, timeline):
        self._timeline = timeline
        self.full, self._writes = 0, count()
        self.writes_left = None  # Until the power fails.
        self.wipe()

    def wipe(self):
        self.files, self.stamps, self.blobs, self.aside, self.state = {}, {}, set(), {}, None
        self.record, self.open = None, set()

    def touch(self, *, needs_room=True):
        if self.writes_left is not None:
            self.writes_left -= 1
            if self.writes_left < 0:
                raise PowerCut(self)
        if self.full and needs_room:
            raise OSError(errno.ENOSPC, "No space left on device")

    def write(self, name, content):
        self.touch(needs_room=content.size > 0)
        self.files[name], self.stamps[name] = (
            content,
            [content.size, int(self._timeline.now * 1e9) + next(self._writes)],
        )

    def add_blob(self, digest):
        self.touch()
        self.blobs.add(digest)

    # The rest is what a Replica needs.

    def load(self):
        return self.state

    def save(self, state):
        self.touch()
        self.state = state

    def load_record(self):
        return self.record

    def save_record(self, record):
        self.touch()
        self.record = record

    def look(self):
        return Look(dict(self.stamps), {folder for name in self.files for folder in parents(name)})

    def stamp(self, name):
        return self.stamps.get(name)

    def is_open(self, name):
        return name in self.open

    def describe(self, name, stamp, *, writer):
        return {"stamp": stamp, "mode": 0o644, "digest": None, "link": None, "writer": writer, "origin": name}

    def capture(self, entry):
        if self.stamps.get(name := entry["origin"]) != entry["stamp"]:
            return None
        content = self.files[name]
        self.add_blob(content.digest)
        shows = name.endswith((".pt", ".pth", ".ckpt", ".safetensors", ".json"))
        shows = shows or (content.size and name.endswith((".bin", ".distcp", ".metadata")))
        return {**entry, "digest": content.digest, **({"is_broken": not content.is_whole} if shows else {})}

    def place(self, name, entry):
        assert entry["digest"] in self.blobs, f"{name} is in the snapshot, but not in the store"
        content = Content.of(entry["digest"])
        self.write(name, content._replace(size=content.size // 2))
        self.write(name, content)
        self.stamps[name] = entry["stamp"]

    def is_intact(self, digest):
        return digest in self.blobs

    def remove(self, name):
        self.touch(needs_room=False)
        del self.files[name], self.stamps[name]

    def set_aside(self, name, epoch):
        self.aside[*epoch, name] = self.files[name]
        self.remove(name)

    def remove_empty(self, folders):
        """There are none, as a folder here is only part of a file's name."""

    def prune_aside(self, **_):
        pass

    def free(self):
        pass

    def digests(self):
        return set(self.blobs)

    def drop_blob(self, digest):
        self.touch(needs_room=False)
        self.blobs.discard(digest)
