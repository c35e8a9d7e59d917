---
# NVIDIA signs the repository's index, not each package.
- name: Add NVIDIA's repository
  ansible.builtin.yum_repository:
    name: nvidia-container-toolkit
    description: NVIDIA Container Toolkit
    baseurl: "{{ host_orders.nvidia_repository }}/stable/rpm/$basearch"
    gpgkey: "{{ host_orders.nvidia_repository }}/gpgkey"
    repo_gpgcheck: true
    gpgcheck: false
  when: "'install the NVIDIA Container Toolkit' in host_orders.steps"

- name: Add Docker's repository
  ansible.builtin.yum_repository:
    name: docker-ce-stable
    file: docker-ce
    description: Docker CE
    baseurl: "{{ host_orders.docker_repository }}/$releasever/$basearch/stable"
    gpgkey: "{{ host_orders.docker_repository }}/gpg"
    gpgcheck: true
  when:
    - "'install Docker' in host_orders.steps"
    - host_orders.distribution == 'rhel'

# The dnf module cannot pass over a broken repository, and on version 8 needs a Python that is too old.
- name: Install packages
  block:
    - name: Run dnf
      ansible.builtin.command:  # noqa: command-instead-of-module
        argv: "{{ ['dnf', 'install', '--assumeyes', '--setopt=*.skip_if_unavailable=True'] + host_orders.rpms }}"
      register: host_dnf
      changed_when: true
  rescue:
    - name: Say why a package is missing
      ansible.builtin.fail:
        msg: |-
          {{ host_dnf.stderr }}
          On version 8, wireguard-tools needs epel-release. If the running kernel has no kernel-modules-extra,
          upgrade it and reboot. If Docker conflicts with podman or runc, remove those.
