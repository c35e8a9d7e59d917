---
argument_specs:
  main:
    short_description: Create keys, and give every host the member table
    description:
      - Each host makes its own key. One planner run then assigns addresses for the whole fleet.
      - It runs after the survey that each playbook begins with.
    options:
      mesh_name:
        type: str
        default: wiretrain
        description: Names the container, its network and the state folder. Two meshes can share hosts.
      mesh_subnet:
        type: str
        default: 10.100.10.0/24
        description: An IPv4 range. Addresses are given in inventory order, then kept.
      mesh_address:
        type: str
        description: Pins this host's address.
      mesh_port:
        type: int
        default: 51820
        description: The UDP port that is published on this host.
      mesh_endpoint:
        type: str
        description: >-
          The C(host) or C(host:port) that peers dial, by default the address that SSH connects to.
          V(none) is for a host that cannot be dialled. Either way, peers also try its LAN and punch through NAT.
      mesh_mtu:
        type: str
        default: auto
        description: A number for all pairs, or V(auto) to measure each pair's path.
      mesh_relay:
        type: raw
        default: auto
        description: >-
          Whether this host may forward for pairs with no direct path. It can read what it forwards.
          V(true) is chosen before V(auto), and V(false) never.
      mesh_ipv6:
        type: raw
        default: auto
        description: >-
          Whether the node gets IPv6 where its host has it. V(auto) does so if an endpoint is an IPv6 address;
          set V(true) for names that have only such addresses.
      mesh_remove:
        type: list
        elements: str
        default: []
        description: Hosts whose keys are revoked. A host that is only absent from the inventory stays a member.
      mesh_link_timeout:
        type: int
        default: 30
        description: Seconds that a link may take to come up.
      mesh_batch:
        type: str
        default: 100%
        description: How many hosts get packages and containers at a time, as Ansible's C(serial). Only with C(-e).
      mesh_trainer_group:
        type: str
        default: gpus
        description: The group of trainers. Node ranks follow its order. Only with C(-e).
      mesh_coordinator_group:
        type: str
        default: coordinator
        description: The group of the one host that holds the rendezvous and does not train. Only with C(-e).
      mesh_teardown:
        type: bool
        default: false
        description: Answers the question that C(teardown.yml) asks.
      mesh_purge:
        type: bool
        default: false
        description: Makes C(teardown.yml) delete the jobs' output and logs as well.
