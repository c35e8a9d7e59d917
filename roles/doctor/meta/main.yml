---
galaxy_info:
  author: The wiretrain maintainers
  description: Test every pair, every node and a real all-reduce
  license: Apache-2.0
  min_ansible_version: "2.19"
dependencies: []
