---
- name: Find the job
  wiretrain.fleet.plan:
    step: locate
    launch: "{{ wiretrain_launch | default(omit) }}"
  run_once: true
  register: job_plan

- name: Show the log
  wiretrain.fleet.follow:
    name: "{{ wiretrain_inventory.name }}"
    job: "{{ job_plan.watch[inventory_hostname] }}"
    launch: "{{ job_plan.launch_id }}"
    until: "{{ wiretrain_follow | default(false) | bool | ternary('ended', 'now') }}"
    output: true
