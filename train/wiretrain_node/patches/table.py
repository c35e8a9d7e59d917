"""Every change to torch, and every private part of torch that a feature relies on."""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections.abc import Collection, Mapping
from functools import partial

from . import (
    compression,
    diloco,
    endings,
    launchers,
    outcomes,
    rendezvous,
    saves,
    shared_folder,
    shims,
    stores,
    timing,
    vitals,
)
from .changes import Change, Feature, Patcher
from .events import tell
from .islands import hooks as islands
from .islands import samplers

# Gloo's threads take the GIL to drop a finished callback, and abort the process if Python is ending by then.
# torch has no way to wait for them.
PAUSE_AT_EXIT_SECONDS = 0.25

COMPRESSION = Feature("job_compression", "gradients would be sent whole", is_required=True)
FP16 = COMPRESSION._replace(name="job_compression=fp16")
BF16 = COMPRESSION._replace(name="job_compression=bf16")
POWERSGD = COMPRESSION._replace(name="job_compression=powersgd")
DILOCO = Feature("job_compression=diloco", "the hosts would not train by DiLoCo", is_required=True)
ISLANDS = Feature("job_islands", "the islands would not train one model", is_required=True)
SHARDS = Feature("DiLoCo under FSDP2", "a sharded model's weights and gradients cross the link in each step")
ONE_MODEL = Feature("DiLoCo's distributed checkpoints", "a save mixes the tensors of several hosts")
BARRIERS = Feature("the roll call at barriers", "a host that leaves its loop early makes the others hang")
ENDINGS = Feature("the merge at the end of training", "the last save lacks the other hosts' last steps")
EMPTY_STEP = Feature("the watch on get_state_dict", "islands take the loading of a checkpoint for training")
LENGTH_GROUPS = Feature("reseeded length groups", "with group_by_length, all islands read the same batches")
STEPS = Feature("the count of steps", "its progress and pace are unknown")
WAITS = Feature("DDP's timers", "the wait for gradients counts as computing, which hides a slow host")
COLLECTIVES = Feature("the count of collectives", "a hang is not traced to the rank that is behind")
WORLD = Feature(
    "the check that its hosts join one world",
    "nothing says if each host works alone",
    on_loss=partial(tell, joined=True),  # Or the summary would claim that they had not.
)
LAUNCHERS = Feature("the check of launchers", "a torchrun that leaves out other hosts is not refused")
ACCELERATE = Feature("the check of Accelerate", "without a GPU, each worker may train a model of its own")
EXIT_BARRIER = Feature("torchrun's long exit barrier", "workers that outlast rank 0 by 300 s may be killed")
WARM = Feature("warm workers", "each attempt waits for them to import torch")
PAUSES = Feature("short pauses in the rendezvous", "each attempt starts a few seconds later")
LOOPBACK = Feature("stores on the loopback", "the pod's neighbours may reach them", is_required=True)
SAVES = Feature("the watch on steps", "a save is told from half of one only by its files")
NATIVE_FILES = Feature("the watch on native reads and writes", "they find only this host's checkpoint files")

ACCELERATOR = "accelerate.accelerator"
C10D = "torch.distributed.distributed_c10d"
COMM_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
DCP = "torch.distributed.checkpoint"
DATA = "torch.utils.data"
FSDP = "torch.distributed.fsdp._fully_shard._fully_shard"
LAUNCHER = "torch.distributed.launcher.api"
HANDLER = "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"
MEETING = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"
OPTIMIZER = "torch.optim.optimizer"
PARALLEL, DDP = "torch.nn.parallel.distributed", "DistributedDataParallel"
TRAINER = "transformers.trainer_pt_utils"

CHANGES = (
    Change(COMPRESSION, PARALLEL, f"{DDP}.__init__", compression.add_slot),
    Change(COMPRESSION, PARALLEL, f"{DDP}.register_comm_hook", compression.register_hook),
    Change(COMPRESSION, PARALLEL, f"{DDP}._register_builtin_comm_hook", compression.register_builtin_hook),
    Change(COMPRESSION, PARALLEL, f"{DDP}._check_comm_hook"),
    Change(COMPRESSION, "torch.distributed", "_register_comm_hook"),
    Change(COMPRESSION, COMM_HOOKS, "default_hooks.allreduce_hook"),
    Change(FP16, COMM_HOOKS, "default_hooks.fp16_compress_hook"),
    Change(BF16, COMM_HOOKS, "default_hooks.bf16_compress_hook"),
    Change(POWERSGD, COMM_HOOKS, "powerSGD_hook.powerSGD_hook"),
    Change(POWERSGD, COMM_HOOKS, "powerSGD_hook.PowerSGDState.maybe_increase_iter"),
    Change(DILOCO, PARALLEL, f"{DDP}.__init__", diloco.keep_to_host, takes=("module", "process_group")),
    Change(DILOCO, PARALLEL, f"{DDP}.forward", diloco.step_before_forward),
    Change(DILOCO, PARALLEL, f"{DDP}.__getstate__", diloco.allow_copies),
    Change(DILOCO, PARALLEL, f"{DDP}.join_hook", diloco.refuse_join),
    Change(DILOCO, PARALLEL, f"{DDP}.register_comm_hook", diloco.refuse_hook),
    Change(DILOCO, OPTIMIZER, "register_optimizer_step_post_hook"),
    Change(DILOCO, C10D, "_get_default_store"),
    Change(SHARDS, FSDP, "fully_shard", diloco.shard_within_host, takes=("module", "mesh")),
    Change(
        ONE_MODEL,
        f"{DCP}.default_planner",
        "DefaultSavePlanner.create_global_plan",
        diloco.save_one_hosts_model,
    ),
    Change(BARRIERS, C10D, "barrier", diloco.note_barrier, takes=("group",)),
    Change(
        ENDINGS, "transformers.trainer_callback", "CallbackHandler.call_event", endings.after_trainers_event
    ),
    Change(ENDINGS, ACCELERATOR, "Accelerator.end_training", endings.before_accelerates_end),
    *(
        Change(ENDINGS, f"{name}.trainer.call", "_call_callback_hooks", endings.before_lightnings_hook)
        for name in ("lightning.pytorch", "pytorch_lightning")
    ),
    Change(ISLANDS, C10D, "_get_default_store"),
    Change(ISLANDS, OPTIMIZER, "Optimizer.__init__", islands.note_optimizer),
    Change(ISLANDS, OPTIMIZER, "register_optimizer_step_post_hook", hook=islands.after_step),
    Change(ISLANDS, "torch.distributed.algorithms.join", "Join.__init__", islands.refuse_join),
    Change(ISLANDS, DATA, "RandomSampler.__iter__", samplers.reseed),
    Change(ISLANDS, DATA, "SubsetRandomSampler.__iter__", samplers.reseed),
    Change(ISLANDS, DATA, "WeightedRandomSampler.__iter__", samplers.reseed),
    Change(ISLANDS, DATA, "DistributedSampler.__iter__", samplers.reseed),
    Change(EMPTY_STEP, f"{DCP}.state_dict", "_init_optim_state", islands.ignore_step),
    Change(LENGTH_GROUPS, TRAINER, "LengthGroupedSampler.__iter__", samplers.reseed),
    Change(LENGTH_GROUPS, TRAINER, "DistributedLengthGroupedSampler.__iter__", samplers.reseed),
    Change(STEPS, OPTIMIZER, "register_optimizer_step_post_hook", hook=timing.count_step),
    Change(STEPS, "torch", "compiler.is_compiling"),
    Change(SAVES, OPTIMIZER, "register_optimizer_step_post_hook", hook=saves.after_step),
    Change(NATIVE_FILES, "torch.serialization", "save", shared_folder.write_second),
    Change(NATIVE_FILES, "safetensors", "serialize_file", shared_folder.write_second),
    Change(NATIVE_FILES, "safetensors", "safe_open", shared_folder.read_first),
    Change(WAITS, PARALLEL, f"{DDP}.__init__", timing.watch_model),
    Change(WAITS, PARALLEL, f"{DDP}._get_ddp_logging_data"),
    Change(WAITS, PARALLEL, f"{DDP}._set_ddp_runtime_logging_sample_rate"),
    *(Change(COLLECTIVES, C10D, f"_world.{name}") for name in ("pg_map", "pg_names", "pg_group_ranks")),
    Change(COLLECTIVES, C10D, "ProcessGroup._get_sequence_number_for_group"),
    Change(WORLD, C10D, "init_process_group", launchers.watch_world),
    Change(WORLD, C10D, "get_world_size"),
    Change(LAUNCHERS, LAUNCHER, "launch_agent", launchers.check_launch),
    Change(LAUNCHERS, LAUNCHER, "LaunchConfig", takes=("max_nodes", "rdzv_endpoint", "rdzv_configs")),
    Change(ACCELERATE, ACCELERATOR, "Accelerator.prepare_model", launchers.check_accelerator),
    Change(EXIT_BARRIER, LAUNCHER, "LocalElasticAgent", launchers.wait_long, takes=("exit_barrier_timeout",)),
    Change(PAUSES, MEETING, "_delay", rendezvous.pause_less, takes=("seconds",)),
    Change(PAUSES, MEETING, "_DistributedRendezvousOpExecutor.run", rendezvous.read_afresh),
    Change(PAUSES, MEETING, "_BackendRendezvousStateHolder", takes=("cache_duration",)),
    Change(LOOPBACK, "torch.distributed", "TCPStore.__init__", stores.listen_on_loopback),
    Change(WARM, HANDLER, "SubprocessHandler._popen", shims.hand_over, takes=("args", "env")),
)


def features_of(env: Mapping[str, str]) -> set[Feature]:
    features = {STEPS, WAITS, COLLECTIVES, WORLD, LAUNCHERS, ACCELERATE, EXIT_BARRIER}
    if (method := env.get(compression.METHOD)) == "diloco":
        features |= {DILOCO, SHARDS, ONE_MODEL, BARRIERS, ENDINGS}
    elif method:
        features |= {COMPRESSION, {"fp16": FP16, "bf16": BF16, "powersgd": POWERSGD}[method]}
    if "WIRETRAIN_ROUNDS" in env:
        features |= {ISLANDS, EMPTY_STEP, LENGTH_GROUPS, ENDINGS}
    if saves.FOLDER in env:
        features |= {SAVES, NATIVE_FILES}
    return features | of_the_node(env)


def of_the_node(env: Mapping[str, str]) -> set[Feature]:
    """The features that torchrun needs as much as its workers."""
    return {LOOPBACK} if "WIRETRAIN_LOOPBACK" in env else set()


def apply(features: Collection[Feature]) -> Patcher:
    """To the modules that are loaded, and to the others as they are imported."""
    patcher = Patcher(change for change in CHANGES if change.feature in features)
    patcher.install()
    return patcher


def install() -> Patcher:
    """In each Python that the training starts, before it imports anything."""
    if saves.FOLDER in os.environ:
        shared_folder.install()
    return apply(features_of(os.environ))


def start() -> None:
    """And then, once that Python has the environment of its attempt."""
    launchers.note_start()
    outcomes.start()
    if saves.FOLDER in os.environ:
        shared_folder.start()
    if os.environ.get(compression.METHOD):
        atexit.register(_let_gloo_finish)
    own = str(os.getpid())
    if "RANK" in os.environ and os.environ.get(vitals.WATCHED, own) == own:
        vitals.start()


def _let_gloo_finish() -> None:
    if "torch" in sys.modules:
        time.sleep(PAUSE_AT_EXIT_SECONDS)
