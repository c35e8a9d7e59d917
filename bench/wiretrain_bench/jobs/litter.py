"""Leaves many small files, or prints much: `files FOLDER COUNT`, or `log MEGABYTES SECONDS`."""

import os
import sys
import time
from pathlib import Path

if sys.argv[1] == "files" and os.environ.get("RANK", "0") == "0":
    for number in range(int(sys.argv[3])):
        path = Path(sys.argv[2], f"part{number // 100}", f"{number}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(os.urandom(100).hex())
elif sys.argv[1] == "log" and os.environ["RANK"] == "0":
    for _ in range(100):
        print(f"{'x' * 99}\n" * int(float(sys.argv[2]) * 100), end="")
        time.sleep(float(sys.argv[3]) / 100)
