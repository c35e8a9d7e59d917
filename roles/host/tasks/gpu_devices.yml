---
- name: Install the unit that creates the GPUs' device files
  ansible.builtin.copy:
    src: wiretrain-gpu-devices.service
    dest: /etc/systemd/system/
    mode: "0644"

- name: Enable the unit
  ansible.builtin.systemd_service:
    name: wiretrain-gpu-devices.service
    enabled: true
