---
- name: Store the member table and wg0.conf
  wiretrain.fleet.mesh:
    name: "{{ wiretrain_inventory.name }}"
    membership:
      host: "{{ inventory_hostname }}"
      table: "{{ mesh_plan.table }}"
    revision: "{{ mesh_plan.writes[inventory_hostname] }}"
  when: inventory_hostname in mesh_plan.writes
