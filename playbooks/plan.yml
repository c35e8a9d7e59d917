---
- name: Plan a fresh fleet without contacting a host
  hosts: "{{ query('wiretrain.fleet.hosts') }}"
  gather_facts: false
  # One host plans for all. With run_once, Ansible would still walk every other through the play.
  serial: 1
  tasks:
    - name: Publish the plan
      wiretrain.fleet.plan:
        step: inventory
        goal: plan

    - name: Leave out the other hosts
      ansible.builtin.meta: end_play
