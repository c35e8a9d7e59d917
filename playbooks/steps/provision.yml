---
# The survey has checked every host's variables against the roles' argument specs, all at once.
- name: Prepare the hosts
  hosts: wiretrain_ready
  serial: "{{ mesh_batch | default('100%', true) }}"
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Pass over a fleet that needs nothing
      ansible.builtin.meta: end_play
      when: wiretrain_hosts.converged

    - name: Install what is missing
      ansible.builtin.import_role:
        name: wiretrain.fleet.host
        rolespec_validate: false

- name: Build the mesh
  hosts: wiretrain_ready
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Pass over a fleet that needs nothing
      ansible.builtin.meta: end_play
      when: wiretrain_hosts.converged

    - name: Make keys and the member table
      ansible.builtin.import_role:
        name: wiretrain.fleet.mesh
        rolespec_validate: false

- name: Start the nodes
  hosts: wiretrain_ready
  serial: "{{ mesh_batch | default('100%', true) }}"
  gather_facts: false
  become: true
  vars:
    ansible_pipelining: true
  tasks:
    - name: Pass over a fleet that needs nothing
      ansible.builtin.meta: end_play
      when: wiretrain_hosts.converged

    - name: Run the container
      ansible.builtin.import_role:
        name: wiretrain.fleet.node
        rolespec_validate: false
