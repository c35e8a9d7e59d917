---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: site

- name: Provision
  ansible.builtin.import_playbook: steps/provision.yml

- name: Verify
  ansible.builtin.import_playbook: steps/verify.yml

- name: Train
  ansible.builtin.import_playbook: steps/train.yml
