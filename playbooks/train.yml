---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: train

- name: Verify
  ansible.builtin.import_playbook: steps/verify.yml

- name: Train
  ansible.builtin.import_playbook: steps/train.yml
