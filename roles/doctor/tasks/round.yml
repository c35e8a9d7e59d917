---
- name: Load links that share nothing
  wiretrain.fleet.probe:
    name: "{{ wiretrain_inventory.name }}"
    test: bandwidth
    request: "{{ doctor_plan.rounds[doctor_round][inventory_hostname] }}"
  when: inventory_hostname in doctor_plan.rounds[doctor_round]
  failed_when: false
