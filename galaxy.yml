---
namespace: wiretrain
name: fleet
version: 0.4.0
readme: README.md
description: PyTorch DDP across GPU hosts on any networks, over WireGuard, from an Ansible inventory.
authors: [The wiretrain maintainers]
license: [Apache-2.0]
tags: [infrastructure, networking, pytorch, wireguard]
build_ignore:
  - ".*"
  - "*.tar.gz"
  - Makefile
  - ansible.cfg
  - bench
  - cli
  - collections
  - dist
  - lab
  - pyproject.toml
  - requirements*.txt  # Those in the root only. Tools read meta/requirements.txt.
  - results
  - scripts
  - site.yml
  - tests
