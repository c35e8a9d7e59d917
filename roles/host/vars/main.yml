---
host_orders: "{{ wiretrain_hosts.preparation[inventory_hostname] }}"
