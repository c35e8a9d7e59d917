---
# The settings are in ../config.yml.
scenario:
  name: host
