---
# Every playbook begins here. It changes nothing, and leaves the hosts to work on in wiretrain_ready.
- name: Survey the fleet
  hosts: "{{ query('wiretrain.fleet.hosts') }}"
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Check the inventory
      wiretrain.fleet.plan:
        step: inventory
        goal: "{{ wiretrain_goal }}"
      run_once: true
      register: wiretrain_inventory

    - name: Read the hosts
      wiretrain.fleet.facts:
        name: "{{ wiretrain_inventory.name }}"
        ask: "{{ wiretrain_inventory.asks[inventory_hostname] }}"
      when: inventory_hostname in wiretrain_inventory.asks
      ignore_unreachable: "{{ wiretrain_tolerant | default(wiretrain_inventory.tolerant) }}"
      ignore_errors: "{{ wiretrain_reports_failures | default(false) }}"
      register: wiretrain_facts

    - name: Read the hosts outside the limit
      wiretrain.fleet.facts:
        name: "{{ wiretrain_inventory.name }}"
        ask: "{{ wiretrain_inventory.asks[item] }}"
      loop: "{{ wiretrain_inventory.read_outside }}"
      delegate_to: "{{ item }}"
      # With run_once, an unreachable host would end the play in spite of ignore_unreachable.
      when: inventory_hostname == ansible_play_hosts[0]
      ignore_unreachable: true
      failed_when: false

    - name: Check the hosts
      wiretrain.fleet.plan:
        step: hosts
        goal: "{{ wiretrain_goal }}"
      run_once: true
      register: wiretrain_hosts

    - name: Choose the hosts to work on
      ansible.builtin.group_by:
        key: wiretrain_ready
      when: inventory_hostname in wiretrain_hosts.ready
      changed_when: false
