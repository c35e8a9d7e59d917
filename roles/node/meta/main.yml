---
galaxy_info:
  author: The wiretrain maintainers
  description: Run one container on each host
  license: Apache-2.0
  min_ansible_version: "2.19"
dependencies: []
