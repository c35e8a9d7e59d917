---
# The settings are in ../config.yml.
scenario:
  name: job
  test_sequence: [create, prepare, converge, idempotence, verify, destroy]
ansible:
  executor:
    args:
      ansible_playbook:
        - --inventory=${MOLECULE_EPHEMERAL_DIRECTORY}/.lab/inventory
        - --extra-vars=job_script=minimal.py
        - --extra-vars=job_results_dir=${MOLECULE_EPHEMERAL_DIRECTORY}/results
