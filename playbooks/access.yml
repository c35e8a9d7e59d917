---
# For `wiretrain exec` and `wiretrain forward`, which limit it to their hosts.
- name: Survey the fleet
  ansible.builtin.import_playbook: steps/survey.yml
  vars:
    wiretrain_goal: observe

- name: Find the way into the node
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Publish the SSH command line
      wiretrain.fleet.access:
        name: "{{ wiretrain_inventory.name }}"
        survey: "{{ wiretrain_facts.survey }}"
        port: "{{ wiretrain_port | default(omit) }}"
