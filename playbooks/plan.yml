---
- name: Plan a fresh fleet without contacting a host
  hosts: "{{ query('wiretrain.fleet.hosts') }}"
  gather_facts: false
  tasks:
    - name: Publish the plan
      wiretrain.fleet.plan:
        step: inventory
        goal: plan
      run_once: true
