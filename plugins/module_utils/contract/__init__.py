"""Everything that crosses a machine boundary: stored documents, messages, and where they are kept.

The controller, the hosts' modules and the supervisor all import this package, so it uses only the standard
library and runs on Python 3.9. Its annotations are read at run time to validate data, so they are written
with `Optional` and `Union`, and no file here postpones them.
"""
