---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: observe

- name: Push a dataset
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Send it to all trainers
      ansible.builtin.import_role:
        name: wiretrain.fleet.push
        rolespec_validate: false
