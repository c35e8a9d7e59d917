"""The planner: pure functions from the inventory and the hosts' surveys to what each host should have.

It does no I/O and imports nothing from Ansible. A run goes through it in this order: fleet, hosts,
members, nodes, links, launch, status.
"""
