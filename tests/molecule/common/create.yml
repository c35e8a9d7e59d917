---
- name: Create the hosts
  hosts: localhost
  gather_facts: false
  tasks:
    - name: Bring up a lab
      ansible.builtin.command:
        cmd: wiretrain lab up --hosts 2
        chdir: "{{ lookup('env', 'MOLECULE_EPHEMERAL_DIRECTORY') }}"
      changed_when: true
