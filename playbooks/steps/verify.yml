---
- name: Verify the mesh
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Choose the links to test
      wiretrain.fleet.plan:
        step: probes
      run_once: true
      register: wiretrain_links

    - name: Test the links
      wiretrain.fleet.facts:
        name: "{{ wiretrain_inventory.name }}"
        ask: "{{ wiretrain_inventory.asks[inventory_hostname] }}"
        probe: "{{ wiretrain_links.probes[inventory_hostname] }}"
      when: not ansible_check_mode and inventory_hostname in wiretrain_links.probes

    - name: Check links, clocks and versions
      wiretrain.fleet.plan:
        step: verify
      when: not ansible_check_mode
      run_once: true
