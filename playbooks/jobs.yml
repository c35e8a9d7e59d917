---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: history
    wiretrain_tolerant: true

- name: Report
  hosts: "{{ query('wiretrain.fleet.hosts') }}"
  gather_facts: false
  tasks:
    - name: Publish the launches
      wiretrain.fleet.plan:
        step: jobs
      run_once: true
