---
- name: Survey the fleet
  ansible.builtin.import_playbook: ../../../playbooks/steps/survey.yml
  vars:
    wiretrain_goal: provision

- name: Converge
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  roles:
    - wiretrain.fleet.host
    - wiretrain.fleet.mesh
