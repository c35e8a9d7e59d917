---
- name: Install wireguard-tools
  ansible.builtin.apt:
    name: wireguard-tools
    install_recommends: false  # wireguard-tools recommends a kernel package.
    update_cache: true
    lock_timeout: 300
  when: "'install wireguard-tools' in host_orders.steps"

# If the toolkit is there before Docker starts, Docker needs no restart to find it.
- name: Install the NVIDIA Container Toolkit
  when: "'install the NVIDIA Container Toolkit' in host_orders.steps"
  block:
    - name: Trust NVIDIA's signing key
      ansible.builtin.get_url:
        url: "{{ host_orders.nvidia_repository }}/gpgkey"
        dest: /usr/share/keyrings/nvidia-container-toolkit-keyring.asc
        mode: "0644"
        force: true

    # Under the name that NVIDIA's guide uses, as apt refuses one source with two keys.
    - name: Add NVIDIA's repository
      ansible.builtin.copy:
        content: >
          deb [signed-by=/usr/share/keyrings/nvidia-container-toolkit-keyring.asc]
          {{ host_orders.nvidia_repository }}/stable/deb/$(ARCH) /
        dest: /etc/apt/sources.list.d/nvidia-container-toolkit.list
        mode: "0644"

    - name: Install the toolkit
      ansible.builtin.apt:
        name: nvidia-container-toolkit
        update_cache: true
        lock_timeout: 300

- name: Install Docker
  ansible.builtin.apt:
    name: docker.io
    install_recommends: true  # Debian 13 only recommends the docker command.
    update_cache: true
    lock_timeout: 300
  when: "'install Docker' in host_orders.steps"
