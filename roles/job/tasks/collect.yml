---
- name: Fetch logs and output
  wiretrain.fleet.fetch:
    name: "{{ wiretrain_inventory.name }}"
    job: "{{ job_plan.watch[inventory_hostname] }}"
    dest: "{{ job_plan.results_dir }}"
    patterns: "{{ job_plan.patterns }}"
    checkpoint: "{{ job_plan.wants_checkpoint }}"
  when:
    - job_plan.wait | default(true)
    - inventory_hostname in job_plan.watch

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
