---
- name: Plan the launch
  wiretrain.fleet.plan:
    step: launch
  run_once: true
  register: job_plan

- name: Launch
  ansible.builtin.import_tasks: launch.yml
  when: inventory_hostname in job_plan.orders | default({}) or inventory_hostname in job_plan.active

- name: Wait in the queue
  ansible.builtin.include_tasks: queue.yml
  when: job_plan.action == 'queue' and job_plan.wait and not ansible_check_mode

- name: Follow the job
  wiretrain.fleet.follow:
    name: "{{ wiretrain_inventory.name }}"
    job: "{{ job_plan.watch[inventory_hostname] }}"
    launch: "{{ job_plan.launch_id }}"
    until: "{{ job_plan.wait | ternary('ended', 'running') }}"
    output: "{{ job_plan.wait and inventory_hostname in job_plan.shown }}"
    progress: "{{ inventory_hostname == job_plan.shown[0] }}"
    pause: 1
    keep_up: true
  when:
    - job_plan.action not in ('nothing', 'queue')
    - inventory_hostname in job_plan.watch
    - not ansible_check_mode

- name: Collect the results
  ansible.builtin.import_tasks: collect.yml
  when: not ansible_check_mode and job_plan.action != 'queue'
