---
argument_specs:
  main:
    short_description: Run one container on each host
    description:
      - The container gets the host's GPUs, C(NET_ADMIN) and one UDP port, and runs the supervisor.
      - It runs after the mesh role.
    options:
      node_runtime:
        type: str
        choices: [auto, docker, direct]
        default: auto
        description: >-
          V(direct) runs the node on the host itself, with its own Python and torch, and reaches its peers over
          SSH. V(auto) does so where Docker cannot run, as in a rented container.
      node_image:
        type: str
        default: auto
        description: >-
          V(auto) is the official PyTorch image that all the fleet's drivers and GPUs can run. Your own needs apt
          or dnf, and Python 3.9 or later with torch. Its entrypoint and user are not used. A host pulls it only
          if it lacks it.
      node_python:
        type: str
        description: >-
          The image's Python that has torch, such as V(/opt/conda/envs/train/bin/python). By default the one on
          its PATH, or else the only one with torch.
      node_image_source:
        type: str
        choices: [registry, controller]
        default: registry
        description: V(controller) sends the image from the controller's Docker to each host whose copy differs.
      node_registry_username:
        type: str
        description: For a private registry.
      node_registry_password:
        type: str
        no_log: true
        description: For a private registry. It is used for the pull and not stored.
      node_packages:
        type: list
        elements: str
        default: []
        description: System packages to layer on the image.
      node_requirements:
        type: str
        description: A pip requirements file on the controller, to layer on the image. It may include others.
      node_gpus:
        type: str
        default: all
        description: V(all) or a count. V(0) trains on the CPU with Gloo.
      node_gpu_devices:
        type: list
        elements: str
        default: []
        description: GPUs by index or UUID, in place of a count.
      node_user:
        type: str
        description: The workers' C(uid:gid). By default the SSH user with all its groups, or 61000:61000 if that is root.
      node_volumes:
        type: list
        elements: str
        default: []
        description: Extra mounts, each C(/on/host:/in/node) with an optional C(:ro).
      node_data_dir:
        type: str
        description: Where jobs and caches lie on the host. By default in the state folder.
      node_shm_size:
        type: str
        description: The size of C(/dev/shm), such as V(16g). By default half of the host's memory.
      node_congestion_control:
        type: str
        default: auto
        description: >-
          TCP's, on the mesh. V(auto) is CUBIC for a peer within 5 ms and BBR for others, V(host) is the
          host's own, and a name such as V(bbr) holds for all peers.
      node_sysctls:
        type: dict
        default: {}
        description: >-
          Network settings for the node alone, laid over wiretrain's TCP tuning. Null in place of a value keeps
          the kernel's own.
      node_wireguard_go:
        type: str
        default: auto
        description: >-
          The wireguard-go of a host whose kernel has no WireGuard. V(auto) has the host fetch Debian 13's.
          V(image) uses the image's own. A URL names another Debian package, or the program itself.
      node_wireguard_go_sha256:
        type: str
        description: The SHA-256 of the file at that URL. A URL needs it.
      node_wireguard_go_ipv6:
        type: bool
        default: false
        description: >-
          Fetch wireguard-go also for a node that has IPv6. Debian 13's misaddresses IPv6 packets, so this is for
          a build that has the fix.
      node_wireguard_go_batch:
        type: bool
        default: true
        description: Run wireguard-go under C(SCHED_BATCH), so that it carries more on a host with few free cores.
      node_recreate:
        type: bool
        default: false
        description: Allow a change that ends a running job, such as a new container.
