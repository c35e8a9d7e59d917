---
galaxy_info:
  author: The wiretrain maintainers
  description: Send a dataset to all trainers
  license: Apache-2.0
  min_ansible_version: "2.19"
dependencies: []
