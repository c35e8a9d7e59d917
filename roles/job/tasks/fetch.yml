---
- name: Find the runs
  wiretrain.fleet.plan:
    step: unfetched
    launch: "{{ wiretrain_launch | default(omit) }}"
  run_once: true
  register: job_plan

- name: Collect the results
  ansible.builtin.import_tasks: collect.yml
