---
# Shared by all scenarios. Each gets a lab of two Docker hosts in its own ephemeral folder.
prerun: false  # It would install a copy of the collection that shadows the checkout.
ansible:
  executor:
    args:
      ansible_playbook:
        - --inventory=${MOLECULE_EPHEMERAL_DIRECTORY}/.lab/inventory
  env:
    ANSIBLE_HOST_KEY_CHECKING: "true"
  playbooks:
    create: ../common/create.yml
    destroy: ../common/destroy.yml
scenario:
  test_sequence: [create, converge, idempotence, verify, destroy]
