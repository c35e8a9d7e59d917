---
- name: Verify
  hosts: gpus
  gather_facts: false
  become: true
  tasks:
    - name: Run wg and reach the engine
      ansible.builtin.command: "{{ item }}"
      loop: [wg --version, docker info]
      changed_when: false

    - name: List the packages
      ansible.builtin.package_facts:
        manager: apt

    - name: Check that nothing needless came along
      ansible.builtin.assert:
        that:
          - "'wireguard-tools' in ansible_facts.packages"
          - "'nvidia-container-toolkit' not in ansible_facts.packages"
          - ansible_facts.packages | select('match', 'linux-image') | list == []
