---
- name: Create the host's key
  wiretrain.fleet.mesh:
    name: "{{ wiretrain_inventory.name }}"
  when: wiretrain_facts.survey.public_key is none

- name: Plan the member table
  wiretrain.fleet.plan:
    step: table
  run_once: true
  register: mesh_plan

- name: Store the plan
  ansible.builtin.import_tasks: store.yml
