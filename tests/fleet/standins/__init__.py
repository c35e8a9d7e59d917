"""Stand-ins for what the lab lacks: GPUs, vendors' repositories, and other systems than Debian."""
