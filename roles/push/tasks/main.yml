---
- name: Measure the dataset
  wiretrain.fleet.plan:
    step: dataset
  run_once: true
  register: push_plan

- name: Send it
  when: not ansible_check_mode
  any_errors_fatal: true  # No host may copy from one whose own copy has failed.
  block:
    - name: Prepare for the dataset
      wiretrain.fleet.dataset:
        name: "{{ wiretrain_inventory.name }}"
        dataset: "{{ push_plan.dataset }}"
        state: prepared
      when: inventory_hostname in push_plan.hosts

    - name: Check for room, and choose its way
      wiretrain.fleet.plan:
        step: spread
      run_once: true
      register: push_way

    - name: Upload the dataset
      wiretrain.fleet.dataset:
        name: "{{ wiretrain_inventory.name }}"
        dataset: "{{ push_plan.dataset }}"
        state: uploaded
      when: inventory_hostname == push_way.first

    - name: Spread it in rounds
      ansible.builtin.include_tasks: round.yml
      loop: "{{ range(push_way.rounds | length) | list }}"
      loop_control:
        loop_var: push_round

    - name: Sum up
      wiretrain.fleet.plan:
        step: pushed
      run_once: true
