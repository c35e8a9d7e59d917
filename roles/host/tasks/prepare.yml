---
- name: Note that a running Docker does not know NVIDIA's hook
  ansible.builtin.file:
    path: /run/wiretrain-gpu-hook
    state: touch
    mode: "0644"
  when: "'install the NVIDIA Container Toolkit' in host_orders.steps"

- name: Install packages
  ansible.builtin.include_tasks: "{{ host_orders.package_manager }}.yml"
  when: host_orders.installs

- name: Have the GPUs' device files at boot
  ansible.builtin.include_tasks: gpu_devices.yml
  when: "'create GPU devices at boot' in host_orders.steps"

- name: Start Docker
  when: "'start Docker' in host_orders.steps"
  block:
    - name: Start Docker, now and at boot
      ansible.builtin.service:
        name: docker
        state: started
        enabled: true
  rescue:
    - name: Read Docker's log
      ansible.builtin.command: journalctl --unit=docker --lines=15 --output=cat --no-pager
      register: host_docker_log
      changed_when: false
      failed_when: false

    - name: Say why Docker does not start
      ansible.builtin.fail:
        msg: |-
          {{ ansible_failed_result.msg }}
          {{ host_docker_log.stdout | default('') }}
          The usual causes: a mistake in /etc/docker/daemon.json; a kernel that was upgraded and needs a reboot;
          or routes that cover all of Docker's address pools, for which `bip` in that file names a free range.

- name: Restart Docker, so that it finds NVIDIA's hook
  ansible.builtin.service:
    name: docker
    state: restarted
  when: "'restart Docker' in host_orders.steps"

# Docker forwards the port, except over IPv6, where its proxy listens on the host.
- name: Open the mesh port in ufw
  ansible.builtin.command:
    cmd: ufw {{ item }} proto udp to any port {{ host_orders.port }} comment wiretrain
  loop: [allow, route allow]
  changed_when: true
  when: "'open the port in ufw' in host_orders.steps"

# Set for now and for good in two calls, because a reload would drop Docker's rules.
- name: Open the mesh port in firewalld
  ansible.builtin.command:
    cmd: firewall-cmd --add-port={{ host_orders.port }}/udp {{ item }}
  loop: ["", --permanent]
  changed_when: true
  when: "'open the port in firewalld' in host_orders.steps"
