---
# The package modules cannot foresee a package from a repository that is yet to be added.
- name: Show what a real run would do
  ansible.builtin.debug:
    msg: "{{ host_orders.steps }}"
  changed_when: true
  when:
    - ansible_check_mode
    - host_orders.steps | length > 0

- name: Prepare the host
  ansible.builtin.include_tasks: prepare.yml
  vars:
    ansible_ssh_extra_args: "{{ wiretrain_facts.ssh_extra_args }}"
  when:
    - not ansible_check_mode
    - host_orders.steps | length > 0
