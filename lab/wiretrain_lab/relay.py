"""Usage, inside a machine: relay.py TAP SECONDS [SOURCE_MAC]

Holds each frame that is sent to the tap, then hands it back, from another source if one is given. It goes
into the background once it is ready, and ends when the tap is deleted.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF = 0x400454CA
IFF_TAP_NO_PI = 0x1002
MAX_FRAME = 65536


def relay(tap: int, delay: float, source: bytes) -> None:
    held: deque[tuple[float, bytes]] = deque()
    while True:
        patience = max(held[0][0] - time.monotonic(), 0) if held else None
        if select.select([tap], [], [], patience)[0]:
            frame = os.read(tap, MAX_FRAME)
            held.append((time.monotonic() + delay, frame[:6] + source + frame[12:] if source else frame))
        while held and held[0][0] <= time.monotonic():
            os.write(tap, held.popleft()[1])


def main(name: str, delay: str, source: str = "") -> None:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP_NO_PI))
    if os.fork() == 0:
        os.setsid()
        os.closerange(0, 3)  # Or else `docker exec` waits for more output.
        relay(tap, float(delay), bytes.fromhex(source.replace(":", "")))


if __name__ == "__main__":
    main(*sys.argv[1:])
