---
galaxy_info:
  author: The wiretrain maintainers
  description: Install wireguard-tools, Docker and the NVIDIA Container Toolkit
  license: Apache-2.0
  min_ansible_version: "2.19"
dependencies: []
