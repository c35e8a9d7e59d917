---
- name: Measure the dataset
  wiretrain.fleet.plan:
    step: dataset
  run_once: true
  register: push_plan

- name: Compare it with what the hosts have
  wiretrain.fleet.dataset:
    name: "{{ wiretrain_inventory.name }}"
    dataset: "{{ push_plan.dataset }}"
    state: compared
  when: inventory_hostname in push_plan.hosts
  any_errors_fatal: true

- name: Check for room, and choose its way
  wiretrain.fleet.plan:
    step: spread
  run_once: true
  register: push_way

- name: Send it
  when: not ansible_check_mode
  any_errors_fatal: true  # No host may show a version that another has failed to get.
  block:
    - name: Upload the dataset
      wiretrain.fleet.dataset:
        name: "{{ wiretrain_inventory.name }}"
        dataset: "{{ push_plan.dataset }}"
        state: uploaded
      when: inventory_hostname == push_way.first

    - name: Check that the folder has not changed
      wiretrain.fleet.plan:
        step: unchanged
      run_once: true

    - name: Spread it in rounds
      ansible.builtin.include_tasks: round.yml
      loop: "{{ range(push_way.rounds | length) | list }}"
      loop_control:
        loop_var: push_round

    - name: Give it to later launches
      wiretrain.fleet.dataset:
        name: "{{ wiretrain_inventory.name }}"
        dataset: "{{ push_plan.dataset }}"
        state: published
      when: inventory_hostname in push_plan.hosts

    - name: Sum up
      wiretrain.fleet.plan:
        step: pushed
      run_once: true
