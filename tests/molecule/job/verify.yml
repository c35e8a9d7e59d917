---
- name: Verify
  hosts: gpus
  gather_facts: false
  become: true
  tasks:
    - name: Read the job's record
      ansible.builtin.slurp:
        src: /var/lib/wiretrain/wiretrain/control/job.json
      register: record

    - name: Check that it ran once, and that its results were fetched
      vars:
        job: "{{ record.content | b64decode | from_json }}"
      ansible.builtin.assert:
        that:
          - job.state == 'succeeded'
          - job.number == 1
          - (job_results_dir ~ '/default/node1/output/model.pt') is file
          - (job_results_dir ~ '/default/' ~ inventory_hostname ~ '/logs/' ~ job.launch) is directory
