---
- name: Copy the dataset from a peer
  wiretrain.fleet.dataset:
    name: "{{ wiretrain_inventory.name }}"
    dataset: "{{ push_plan.dataset }}"
    state: copying
    source: "{{ push_way.rounds[push_round][inventory_hostname] }}"
  when: inventory_hostname in push_way.rounds[push_round]
  any_errors_fatal: true
