---
- name: Add NVIDIA's repository
  when: "'install the NVIDIA Container Toolkit' in host_orders.steps"
  block:
    - name: Trust NVIDIA's signing key
      ansible.builtin.get_url:
        url: "{{ host_orders.nvidia_repository }}/gpgkey"
        dest: /usr/share/keyrings/nvidia-container-toolkit-keyring.asc
        mode: "0644"
        force: true

    # Under the name that NVIDIA's guide uses, as apt refuses one source with two keys.
    - name: List NVIDIA's packages
      ansible.builtin.copy:
        content: >
          deb [signed-by=/usr/share/keyrings/nvidia-container-toolkit-keyring.asc]
          {{ host_orders.nvidia_repository }}/stable/deb/$(ARCH) /
        dest: /etc/apt/sources.list.d/nvidia-container-toolkit.list
        mode: "0644"

# The apt module gives up if any source fails, even one that has nothing to do with these packages.
# On a new cloud machine, the first automatic update may hold the lock for minutes.
- name: Read the package lists
  ansible.builtin.command: apt-get update --quiet  # noqa: command-instead-of-module
  environment:
    LC_ALL: C
  register: host_lists
  until: "'Could not get lock' not in host_lists.stderr"
  retries: 60
  delay: 5
  changed_when: false
  failed_when: false

- name: Install packages
  block:
    - name: Install wireguard-tools
      ansible.builtin.apt:
        name: wireguard-tools
        install_recommends: false  # wireguard-tools recommends a kernel package.
        update_cache: false
        lock_timeout: 300
      when: "'install wireguard-tools' in host_orders.steps"

    # If the toolkit is there before Docker starts, Docker needs no restart to find it.
    - name: Install the NVIDIA Container Toolkit
      ansible.builtin.apt:
        name: nvidia-container-toolkit
        update_cache: false
        lock_timeout: 300
      when: "'install the NVIDIA Container Toolkit' in host_orders.steps"

    - name: Install Docker
      ansible.builtin.apt:
        name: docker.io
        install_recommends: true  # Debian 13 only recommends the docker command.
        update_cache: false
        lock_timeout: 300
      when: "'install Docker' in host_orders.steps"
  rescue:
    - name: Say why a package is missing
      ansible.builtin.fail:
        msg: |-
          {{ ansible_failed_result.msg }}
          {% if host_lists.stderr %}
          Some package lists could not be read. Mend or remove these sources:
          {{ host_lists.stderr }}
          {% endif %}
