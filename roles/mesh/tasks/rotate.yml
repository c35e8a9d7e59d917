---
- name: Create the next key
  wiretrain.fleet.mesh:
    name: "{{ wiretrain_inventory.name }}"
    state: rotating

- name: Plan a table with both keys
  wiretrain.fleet.plan:
    step: keys
  run_once: true
  register: mesh_plan

- name: Stage the next keys
  ansible.builtin.import_tasks: store.yml

# From here on the supervisors need no controller. Any later run drops the old keys from the table.
- name: Finish the rotation
  when: not ansible_check_mode
  block:
    - name: Wait for the supervisor to switch
      wiretrain.fleet.facts:
        name: "{{ wiretrain_inventory.name }}"
        ask: "{{ wiretrain_inventory.asks[inventory_hostname] }}"
      register: mesh_switched
      until: mesh_switched.survey is defined and mesh_switched.survey.next_public_key is none
      retries: 60
      delay: 1

    - name: Plan a table without the old keys
      wiretrain.fleet.plan:
        step: keys
      run_once: true
      register: mesh_plan

    - name: Drop the old keys
      ansible.builtin.import_tasks: store.yml
