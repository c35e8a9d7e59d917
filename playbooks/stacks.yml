---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: observe
    wiretrain_tolerant: true

- name: Report
  hosts: "{{ query('wiretrain.fleet.hosts') }}"
  gather_facts: false
  tasks:
    - name: Publish the stacks
      wiretrain.fleet.plan:
        step: stacks
        job: "{{ wiretrain_name | default(omit) }}"
      run_once: true
