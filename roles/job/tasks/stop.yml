---
- name: Find what to stop
  wiretrain.fleet.plan:
    step: stop
    job: "{{ wiretrain_name | default(omit) }}"
    launch: "{{ wiretrain_launch | default(omit) }}"
  run_once: true
  register: job_plan

- name: Stop the job
  wiretrain.fleet.job:
    name: "{{ wiretrain_inventory.name }}"
    state: stopped
    launches: "{{ job_plan.launches }}"
