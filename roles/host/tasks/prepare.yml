---
- name: Note that a running Docker does not know NVIDIA's hook
  ansible.builtin.file:
    path: /run/wiretrain-gpu-hook
    state: touch
    mode: "0644"
  when: "'install the NVIDIA Container Toolkit' in host_orders.steps"

- name: Install packages
  ansible.builtin.include_tasks: "{{ host_orders.package_manager }}.yml"
  when: host_orders.package_manager is not none

- name: Have the GPUs' device files at boot
  ansible.builtin.include_tasks: gpu_devices.yml
  when: "'create GPU devices at boot' in host_orders.steps"

- name: Start Docker, now and at boot
  ansible.builtin.service:
    name: docker
    state: started
    enabled: true
  when: "'start Docker' in host_orders.steps"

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
