---
- name: Verify
  hosts: gpus
  gather_facts: false
  become: true
  tasks:
    - name: Look at the key
      ansible.builtin.stat:
        path: /var/lib/wiretrain/wiretrain/mesh/private.key
        get_checksum: false
      register: key

    - name: Derive the public key
      ansible.builtin.shell: wg pubkey < {{ key.stat.path }}
      changed_when: false
      register: public_key

    - name: Have wg-quick read the configuration
      ansible.builtin.command: wg-quick strip /var/lib/wiretrain/wiretrain/mesh/wg0.conf
      changed_when: false
      register: config

    - name: Check that each host has the other as its one peer
      vars:
        other: "{{ groups.gpus | difference([inventory_hostname]) | first }}"
      ansible.builtin.assert:
        that:
          - key.stat.mode == '0600'
          - config.stdout_lines | select('match', 'PublicKey') | list == ['PublicKey = ' ~ hostvars[other].public_key.stdout]
          - ('Endpoint = ' ~ hostvars[other].ansible_host ~ ':51820') in config.stdout_lines
