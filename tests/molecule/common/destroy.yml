---
- name: Destroy the hosts
  hosts: localhost
  gather_facts: false
  tasks:
    - name: Take the lab down
      ansible.builtin.command:
        cmd: wiretrain lab down
        chdir: "{{ lookup('env', 'MOLECULE_EPHEMERAL_DIRECTORY') }}"
      changed_when: true
