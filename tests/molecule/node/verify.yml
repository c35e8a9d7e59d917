---
- name: Verify
  hosts: gpus
  gather_facts: false
  become: true
  tasks:
    - name: Inspect the container
      ansible.builtin.command: docker container inspect wiretrain
      changed_when: false
      register: inspected

    - name: Check its privileges
      vars:
        config: "{{ (inspected.stdout | from_json)[0].HostConfig }}"
      ansible.builtin.assert:
        that:
          - config.CapAdd | map('replace', 'CAP_', '') | list == ['NET_ADMIN']
          - config.PortBindings | list == ['51820/udp']
          - not config.Privileged

    - name: Wait for a handshake
      ansible.builtin.command: docker exec wiretrain wg show wg0
      changed_when: false
      register: tunnel
      until: "'latest handshake' in tunnel.stdout"
      retries: 30
      delay: 1
