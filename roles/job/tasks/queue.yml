---
- name: Wait for its turn
  wiretrain.fleet.follow:
    name: "{{ wiretrain_inventory.name }}"
    job: "{{ job_plan.watch[inventory_hostname] }}"
    launch: "{{ job_plan.launch_id }}"
    until: dequeued
  when: inventory_hostname == job_plan.scheduler
  any_errors_fatal: true

- name: Read the hosts again
  wiretrain.fleet.facts:
    name: "{{ wiretrain_inventory.name }}"
    ask: "{{ wiretrain_inventory.asks[inventory_hostname] | combine({'history': true, 'peers': []}) }}"
  ignore_unreachable: true

- name: Find where it has begun
  wiretrain.fleet.plan:
    step: dequeued
    launch: "{{ job_plan.launch_id }}"
  run_once: true
  register: job_plan
