---
- name: Choose the links to examine
  wiretrain.fleet.plan:
    step: examination
  run_once: true
  register: doctor_examination

- name: Examine the node and its links
  wiretrain.fleet.probe:
    name: "{{ wiretrain_inventory.name }}"
    test: links
    request: "{{ doctor_examination.requests[inventory_hostname] }}"
  when: inventory_hostname in doctor_examination.requests
  failed_when: false

- name: Plan the load
  wiretrain.fleet.plan:
    step: load
  run_once: true
  register: doctor_plan

- name: Measure bandwidth in rounds
  ansible.builtin.include_tasks: round.yml
  loop: "{{ range(doctor_plan.rounds | length) | list }}"
  loop_control:
    loop_var: doctor_round

- name: Start the all-reduce
  wiretrain.fleet.probe:
    name: "{{ wiretrain_inventory.name }}"
    test: start_collective
    request: "{{ doctor_plan.collective[inventory_hostname] }}"
  when: inventory_hostname in doctor_plan.collective
  failed_when: false

- name: Await the all-reduce
  wiretrain.fleet.probe:
    name: "{{ wiretrain_inventory.name }}"
    test: finish_collective
    request: "{{ doctor_plan.collective[inventory_hostname] }}"
  when: inventory_hostname in doctor_plan.collective
  failed_when: false
