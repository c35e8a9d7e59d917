---
- name: Check that it is the named job that runs
  wiretrain.fleet.plan:
    step: stop
    job: "{{ wiretrain_name }}"
  when: wiretrain_name is defined
  run_once: true

- name: Stop the job
  wiretrain.fleet.job:
    name: "{{ wiretrain_inventory.name }}"
    state: stopped
