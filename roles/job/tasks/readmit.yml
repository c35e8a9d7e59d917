---
- name: Find the hosts that were left out
  wiretrain.fleet.plan:
    step: readmit
    job: "{{ wiretrain_name | default(omit) }}"
    hosts: "{{ wiretrain_readmit | default([]) }}"
  run_once: true
  register: job_plan

- name: Take them back
  wiretrain.fleet.job:
    name: "{{ wiretrain_inventory.name }}"
    state: readmitted
    hosts: "{{ job_plan.hosts[inventory_hostname] }}"
  when: inventory_hostname in job_plan.hosts
