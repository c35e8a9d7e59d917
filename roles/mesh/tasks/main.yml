---
- name: Create the host's key
  wiretrain.fleet.mesh:
    name: "{{ wiretrain_inventory.name }}"
    kinds: "{{ wiretrain_hosts.missing_keys[inventory_hostname] }}"
  when: inventory_hostname in wiretrain_hosts.missing_keys

- name: Plan the member table
  wiretrain.fleet.plan:
    step: table
  run_once: true
  register: mesh_plan

- name: Store the plan
  ansible.builtin.import_tasks: store.yml
