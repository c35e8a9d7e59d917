---
- name: Provision the fleet
  ansible.builtin.import_playbook: ../../../playbooks/provision.yml
