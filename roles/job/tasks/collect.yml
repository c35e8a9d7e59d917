---
- name: Fetch logs and output
  wiretrain.fleet.fetch:
    name: "{{ wiretrain_inventory.name }}"
    data_dir: "{{ job_plan.watch[inventory_hostname].data_dir }}"
    runs: "{{ job_plan.runs[inventory_hostname] }}"
    labels: "{{ job_plan.labels }}"
    dest: "{{ job_plan.results_dir }}"
    patterns: "{{ job_plan.patterns }}"
    checkpoint: "{{ job_plan.wants_checkpoint }}"
  when:
    - job_plan.wait | default(true)
    - inventory_hostname in job_plan.runs

- name: Sum up
  wiretrain.fleet.plan:
    step: summary
  run_once: true
  register: job_outcome

- name: Fail if the job has
  ansible.builtin.fail:
    msg: "{{ job_outcome.failure }}"
  when: job_outcome.failure is defined
  run_once: true
