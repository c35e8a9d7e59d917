---
argument_specs:
  main:
    short_description: Launch a job, follow it and fetch its results
    description:
      - Sends the code, hands the launch to the supervisors and waits for the outcome.
      - It runs on a provisioned fleet, after the survey that each playbook begins with.
    options:
      job_name:
        type: str
        default: default
        description: A label for the job's runs and its results. If it is set, fetching and logs go by it.
      job_src:
        type: str
        description: >-
          A folder on the controller, of at most 1 GiB.
          By default the bundled examples, or the current folder if the command line names what to run.
      job_include:
        type: list
        elements: str
        default: []
        description: Ignored or private files to send all the same, as C(.gitignore) patterns.
      job_script:
        type: str
        description: The script, within O(job_src). With the bundled examples it is C(gpt.py) unless set to C(minimal.py).
      job_module:
        type: str
        description: A module to run as with C(python -m), in place of a script.
      job_command:
        type: str
        description: >-
          A shell command that runs once on each trainer, in place of torchrun and a script. It gets C(NNODES),
          C(NODE_RANK), C(NPROC_PER_NODE), C(MASTER_ADDR), C(MASTER_PORT), and the C(PET_) variables with which a bare
          torchrun joins the right world.
      job_args:
        type: raw
        default: []
        description: The script's arguments, as a list or a shell-style string. Nothing in them is expanded.
      job_setup:
        type: str
        description: >-
          A shell command that runs on each trainer before each launch trains, for as long as it works. It
          runs in bash, and ends at the first command that fails.
      job_env:
        type: dict
        default: {}
        description: Environment variables. They may differ between hosts.
      job_secrets:
        type: dict
        default: {}
        no_log: true
        description: Environment variables that lie in a root-only file until the job ends, and are masked in logs.
      job_procs:
        type: int
        description: Workers on this host. By default one for each GPU, else 1.
      job_torchrun_args:
        type: raw
        default: []
        description: Extra flags for torchrun. Those that wiretrain sets are refused.
      job_rendezvous:
        type: str
        default: c10d
        description: Also V(static) or V(etcd). V(etcd) adds etcd and its Python client to the nodes' image.
      job_rdzv_endpoint:
        type: str
        description: The C(host:port) of your own etcd, or the path of c10d's file store on a shared volume.
      job_rdzv_conf:
        type: dict
        default: {}
        description: Extra rendezvous settings. A key that the backend does not know is refused.
      job_min_nodes:
        type: int
        description: Makes the job elastic. It trains on as few trainers as this, and takes in others as they come.
      job_max_restarts:
        type: int
        description: >-
          How many failures and losses the job outlives. By default 0, or 3 with O(job_min_nodes) or
          O(job_islands). Each island has so many of its own.
      job_recovery_timeout:
        type: int
        default: 600
        description: Seconds that a restart waits for the leader, or for enough trainers.
      job_checkpoint_dir:
        type: str
        description: >-
          A folder or one file in the node, which the trainers copy among themselves. A relative path counts from
          C(/job/src). Its newest whole state is fetched to C(results/JOB/checkpoint/).
      job_resume:
        type: str
        default: auto
        description: >-
          Whether a launch continues an earlier run of its name, with that run's folders and checkpoint. V(auto)
          continues the same job, V(always) the latest run, and V(never) none.
      job_resume_from:
        type: str
        description: A folder or file on the controller that seeds O(job_checkpoint_dir) if the run holds no checkpoint.
      job_resume_args:
        type: raw
        default: []
        description: >-
          Arguments that are added once O(job_checkpoint_dir) holds a whole save. C({checkpoint}) in them becomes the
          path of the newest.
      job_compression:
        type: str
        default: none
        description: >-
          V(fp16), V(bf16) or V(powersgd) makes the script's DDP models send fewer bytes, with PyTorch's own
          hooks. A model that registers a hook keeps it. With V(diloco), hosts train apart and exchange their
          weights now and then.
      job_diloco_every:
        type: str
        default: auto
        description: Steps between DiLoCo's outer steps. V(auto) follows the measured times of a step and an exchange.
      job_diloco_bits:
        type: int
        default: 8
        description: Bits for each number in DiLoCo's exchange. Also V(4) or V(2).
      job_powersgd_rank:
        type: int
        default: 4
        description: The rank of PowerSGD's approximation. A higher one is more exact and sends more.
      job_powersgd_start:
        type: int
        default: 10
        description: Steps that each attempt takes with whole gradients before PowerSGD begins. At least 2.
      job_notify:
        type: str
        description: >-
          A shell command that runs on the leader's node, for up to a minute, when a launch restarts, stalls or ends.
          It gets C(WIRETRAIN_JOB), C(WIRETRAIN_STATE), C(WIRETRAIN_REASON) and the secrets.
      job_stall_timeout:
        type: int
        description: >-
          Seconds without progress after which an attempt counts as failed. By default a stall is only reported,
          after two minutes.
      job_hosts:
        type: raw
        description: >-
          A host pattern, or a number of free trainers, which are chosen for equal GPUs and good links. By default
          the job gets all hosts.
      job_queue:
        type: bool
        default: false
        description: Wait for busy hosts, in order of arrival. The fleet holds the queue, so it needs no controller.
      job_islands:
        type: bool
        default: false
        description: >-
          Each host trains in a torchrun world of its own, at its own pace, and meets the others only at outer
          steps. Workers get C(WIRETRAIN_ISLAND) and C(WIRETRAIN_ISLANDS).
      job_wait:
        type: bool
        default: true
        description: Follow the job to its end and fetch. Otherwise return once it runs.
      job_timeout:
        type: int
        description: Seconds from the launch until the job is stopped. By default there is no limit.
      job_stop_grace:
        type: int
        default: 30
        description: Seconds between SIGTERM and SIGKILL.
      job_join_timeout:
        type: int
        default: 90
        description: Seconds that a node may take to report, and again to join once every node is prepared.
      job_peer_timeout:
        type: int
        default: 20
        description: Seconds of silence after which a node counts as lost.
      job_log_limit:
        type: str
        default: 128m
        description: >-
          How much log one launch keeps on a node, of which the start and the end survive. All launches
          together keep eight times as much.
      job_replace:
        type: bool
        default: false
        description: Stop a different job that is running.
      job_rerun:
        type: bool
        default: false
        description: Repeat a job that succeeded or was stopped.
      job_results_dir:
        type: str
        default: results
        description: Gets C(JOB/HOST/output/), C(JOB/HOST/logs/LAUNCH/) and, if fetched, C(JOB/HOST/src/).
      job_fetch:
        type: list
        elements: str
        description: >-
          Globs, in C(.gitignore) style, for files in the output folder or written in the working folder.
          By default all output. Logs are always fetched.
