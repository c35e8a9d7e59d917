"""The tunnel: its device, firewall and routes, and the choice of a path to each peer."""
