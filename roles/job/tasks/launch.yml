---
- name: Hand out the launch
  any_errors_fatal: true
  block:
    - name: Send the code
      wiretrain.fleet.job:
        name: "{{ wiretrain_inventory.name }}"
        state: staged
        source: "{{ wiretrain_inventory.source }}"
      when: inventory_hostname in job_plan.code_ahead

    - name: Send the checkpoint to resume from
      wiretrain.fleet.job:
        name: "{{ wiretrain_inventory.name }}"
        state: staged
        seed: "{{ job_plan.seeds[inventory_hostname] }}"
      when: inventory_hostname in job_plan.seeds

    - name: Stop the earlier job
      wiretrain.fleet.job:
        name: "{{ wiretrain_inventory.name }}"
        state: stopped
        reason: "{{ job_plan.stop_reason }}"
        code: replaced
        launches: ["{{ job_plan.active[inventory_hostname] }}"]
      when: inventory_hostname in job_plan.active

    # The leader takes only one launch, so of two controllers that race, the loser stops here.
    # Of a queued launch, the leader is its scheduler, which must have it before the others do.
    - name: Start the job on the leader
      wiretrain.fleet.job:
        name: "{{ wiretrain_inventory.name }}"
        state: "{{ (job_plan.action == 'queue') | ternary('queued', 'started') }}"
        resources: "{{ job_plan.resources | default(omit) }}"
        launch: "{{ job_plan.launch }}"
        order: "{{ job_plan.orders[inventory_hostname] }}"
        source: "{{ wiretrain_inventory.source if inventory_hostname in job_plan.code_enclosed else omit }}"
      when: inventory_hostname == job_plan.launch.leader

    - name: Start the job on the other nodes
      wiretrain.fleet.job:
        name: "{{ wiretrain_inventory.name }}"
        state: "{{ (job_plan.action == 'queue') | ternary('queued', 'started') }}"
        resources: "{{ job_plan.resources | default(omit) }}"
        launch: "{{ job_plan.launch }}"
        order: "{{ job_plan.orders[inventory_hostname] }}"
        source: "{{ wiretrain_inventory.source if inventory_hostname in job_plan.code_enclosed else omit }}"
      when: inventory_hostname != job_plan.launch.leader and inventory_hostname in job_plan.orders
