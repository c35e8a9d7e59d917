---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: status
    wiretrain_tolerant: true
    wiretrain_reports_failures: true

- name: Report
  hosts: "{{ query('wiretrain.fleet.hosts') }}"
  gather_facts: false
  tasks:
    - name: Publish the status
      wiretrain.fleet.plan:
        step: status
        job: "{{ wiretrain_name | default(omit) }}"
      run_once: true
