---
- name: Install wireguard-tools
  ansible.builtin.dnf:
    name: wireguard-tools
  when: "'install wireguard-tools' in host_orders.steps"

# If the toolkit is there before Docker starts, Docker needs no restart to find it.
- name: Install the NVIDIA Container Toolkit
  when: "'install the NVIDIA Container Toolkit' in host_orders.steps"
  block:
    # NVIDIA signs the repository's index, not each package.
    - name: Add NVIDIA's repository
      ansible.builtin.yum_repository:
        name: nvidia-container-toolkit
        description: NVIDIA Container Toolkit
        baseurl: "{{ host_orders.nvidia_repository }}/stable/rpm/$basearch"
        gpgkey: "{{ host_orders.nvidia_repository }}/gpgkey"
        repo_gpgcheck: true
        gpgcheck: false

    - name: Install the toolkit
      ansible.builtin.dnf:
        name: nvidia-container-toolkit

- name: Install Docker
  when: "'install Docker' in host_orders.steps"
  block:
    - name: Add Docker's repository
      ansible.builtin.yum_repository:
        name: docker-ce-stable
        file: docker-ce
        description: Docker CE
        baseurl: "{{ host_orders.docker_repository }}/$releasever/$basearch/stable"
        gpgkey: "{{ host_orders.docker_repository }}/gpg"
        gpgcheck: true
      when: host_orders.distribution == 'rhel'

    - name: Install the engine
      ansible.builtin.dnf:
        name: "{{ (host_orders.distribution == 'rhel') | ternary('docker-ce', 'moby-engine') }}"
