---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: history

- name: Fetch the results
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Fetch this folder's runs
      ansible.builtin.import_role:
        name: wiretrain.fleet.job
        tasks_from: fetch
        rolespec_validate: false
