---
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: clean

- name: Free room
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Show what takes room, and choose what goes
      wiretrain.fleet.plan:
        step: clean
        job: "{{ wiretrain_name | default(omit) }}"
        launch: "{{ wiretrain_launch | default(omit) }}"
        dataset: "{{ wiretrain_dataset | default(omit) }}"
      run_once: true
      register: wiretrain_cleaning

    - name: Remove it
      wiretrain.fleet.clean:
        name: "{{ wiretrain_inventory.name }}"
        data_dir: "{{ wiretrain_cleaning.removals[inventory_hostname].data_dir }}"
        runs: "{{ wiretrain_cleaning.removals[inventory_hostname].runs }}"
        datasets: "{{ wiretrain_cleaning.removals[inventory_hostname].datasets }}"
      when: inventory_hostname in wiretrain_cleaning.removals
