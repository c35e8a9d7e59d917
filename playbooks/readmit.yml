---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: control
    wiretrain_tolerant: true

- name: Take back the hosts that a job has left out
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Take back the hosts that a job has left out
      ansible.builtin.import_role:
        name: wiretrain.fleet.job
        tasks_from: readmit
        rolespec_validate: false
