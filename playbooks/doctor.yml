---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: observe
    wiretrain_tolerant: true

- name: Examine the fleet
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  ignore_unreachable: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Test links, nodes and an all-reduce
      ansible.builtin.import_role:
        name: wiretrain.fleet.doctor
        rolespec_validate: false

- name: Report
  hosts: "{{ query('wiretrain.fleet.hosts') }}"
  gather_facts: false
  tasks:
    - name: Publish the findings
      wiretrain.fleet.plan:
        step: diagnosis
      run_once: true
      register: wiretrain_outcome

    - name: Fail if there is an error
      ansible.builtin.fail:
        msg: "{{ wiretrain_outcome.failure }}"
      when: wiretrain_outcome.failure is defined
      run_once: true
