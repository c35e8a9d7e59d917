---
- name: Run the container
  wiretrain.fleet.node:
    name: "{{ wiretrain_inventory.name }}"
    spec: "{{ wiretrain_hosts.nodes[inventory_hostname] }}"
    image_digest: "{{ wiretrain_facts.survey.image_digest }}"
