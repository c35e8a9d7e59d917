---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: control
    wiretrain_tolerant: "{{ wiretrain_name is defined or wiretrain_launch is defined }}"

- name: Stop the job
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Stop the job
      ansible.builtin.import_role:
        name: wiretrain.fleet.job
        tasks_from: stop
        rolespec_validate: false
