---
# A fuller inventory in YAML. The hosts are placeholders: copy it, and put in your own.
all:
  vars:
    ansible_user: ubuntu
    node_image: registry.example/team/trainer:2026.12
    node_registry_username: deploy
    node_registry_password: "{{ vault_registry_password }}"
    node_volumes: [/mnt/datasets:/data:ro]
    job_name: pretrain
    job_src: ~/src/model
    job_script: train.py
    job_args: [--data, /data/corpus, --steps, "20000"]
    job_secrets:
      HF_TOKEN: "{{ vault_hf_token }}"
  children:
    gpus:
      children:
        cloud:
          hosts:
            gpu[1:4].cloud.example:
        office:
          hosts:
            workstation:
              ansible_host: workstation.office.example
              mesh_endpoint: router.office.example:51900  # Forwarded to its port 51820.
              node_gpu_devices: [0, 2]
