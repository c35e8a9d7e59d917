---
- name: Provision the fleet, then train
  ansible.builtin.import_playbook: playbooks/site.yml
