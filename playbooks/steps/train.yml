---
- name: Train
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Run the job
      ansible.builtin.import_role:
        name: wiretrain.fleet.job
        rolespec_validate: false
