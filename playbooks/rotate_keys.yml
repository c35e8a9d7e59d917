---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: rotate

- name: Rotate the keys
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Replace every key
      ansible.builtin.import_role:
        name: wiretrain.fleet.mesh
        tasks_from: rotate
        rolespec_validate: false

- name: Verify
  ansible.builtin.import_playbook: steps/verify.yml
