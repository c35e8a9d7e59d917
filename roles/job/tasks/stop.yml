---
- name: Stop the job
  wiretrain.fleet.job:
    name: "{{ wiretrain_inventory.name }}"
    state: stopped
