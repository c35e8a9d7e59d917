---
galaxy_info:
  author: The wiretrain maintainers
  description: Create keys, and give every host the member table
  license: Apache-2.0
  min_ansible_version: "2.19"
dependencies: []
