---
argument_specs:
  main:
    short_description: Install wireguard-tools, Docker and the NVIDIA Container Toolkit
    description:
      - Installs only what a host lacks, and opens the mesh port in an active ufw or firewalld.
      - It never edits Docker's configuration. It runs after the survey that each playbook begins with.
    options:
      host_restart_docker:
        type: bool
        default: false
        description: >-
          Allow a restart of Docker although containers run. Docker needs one after the toolkit is
          first installed.
      host_nvidia_repository:
        type: str
        default: https://nvidia.github.io/libnvidia-container
        description: >-
          Where the toolkit comes from. A mirror needs C(gpgkey), C(stable/deb/ARCH) and
          C(stable/rpm/ARCH).
      host_docker_repository:
        type: str
        default: https://download.docker.com/linux/rhel
        description: >-
          Where Rocky and its kin get Docker. Debian, Ubuntu and Fedora use their own packages.
