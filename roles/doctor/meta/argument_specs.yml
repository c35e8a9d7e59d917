---
argument_specs:
  main:
    short_description: Test every pair, every node and a real all-reduce
    description:
      - Changes nothing on the hosts. It writes C(doctor.json) and C(doctor.png) to C(job_results_dir).
      - It runs on a provisioned fleet, after the survey that each playbook begins with.
    options:
      doctor_parameters:
        type: raw
        default: 124M
        description: The size of the model whose gradient exchange is estimated, such as V(1.3B).
      doctor_load:
        type: bool
        default: false
        description: Test bandwidth and the all-reduce although a job is running.
      doctor_seconds:
        type: int
        default: 2
        description: How long each direction of a link is loaded.
      doctor_timeout:
        type: int
        default: 90
        description: Seconds that the all-reduce may take, from importing torch to its end.
