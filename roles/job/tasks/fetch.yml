---
- name: Find the job
  wiretrain.fleet.plan:
    step: locate
    alone: true
  run_once: true
  register: job_plan

- name: Collect the results
  ansible.builtin.import_tasks: collect.yml
