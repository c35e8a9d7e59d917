---
# What ansible-builder adds to an execution environment for this collection, as for AWX.
version: 1
dependencies:
  python: meta/requirements.txt
  system: meta/bindep.txt
