---
galaxy_info:
  author: The wiretrain maintainers
  description: Launch a job, follow it and fetch its results
  license: Apache-2.0
  min_ansible_version: "2.19"
dependencies: []
