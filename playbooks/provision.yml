---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: provision

- name: Provision
  ansible.builtin.import_playbook: steps/provision.yml

- name: Verify
  ansible.builtin.import_playbook: steps/verify.yml
