---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: history
    wiretrain_tolerant: true

- name: Show the logs
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Show a launch's logs
      ansible.builtin.import_role:
        name: wiretrain.fleet.job
        tasks_from: logs
        rolespec_validate: false
