---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: teardown

- name: Tear the fleet down
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Check that no job runs
      wiretrain.fleet.plan:
        step: teardown
      run_once: true
      register: wiretrain_teardown

    - name: Ask first
      ansible.builtin.pause:
        prompt: "{{ wiretrain_teardown.question }} Type yes to go on"
      when: not wiretrain_teardown.confirmed
      register: wiretrain_answer

    - name: Require a yes
      ansible.builtin.fail:
        msg: Nothing was removed. Answer yes, or set mesh_teardown=true.
      when:
        - not wiretrain_teardown.confirmed
        - wiretrain_answer.user_input | trim | lower != 'yes'
      run_once: true

    - name: Remove the node
      wiretrain.fleet.node:
        name: "{{ wiretrain_inventory.name }}"
        state: "{{ wiretrain_teardown.state }}"
        spec: "{{ wiretrain_teardown.places[inventory_hostname] }}"

    - name: Remove the keys and the member table
      wiretrain.fleet.mesh:
        name: "{{ wiretrain_inventory.name }}"
        state: absent
