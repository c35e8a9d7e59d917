"""The workers' account, its processes, and their output."""
