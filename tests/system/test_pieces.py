"""job_gloo_pieces on forked ranks with Gloo. tests/fleet has it on a link that is really long."""

import copy
import gc
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import ranks
from wiretrain_node.patches import compression, pieces

from ..unit.factories import fleet, settings
from .test_checkpoint import DEADLINE, FORK
from .test_diloco import _dynamo_is_imported, loss_of, on_hosts  # noqa: F401

MIB = 1 << 18  # In floats.
UNPATCHED_INIT = vars(dist.ProcessGroupGloo)["__init__"]
UNPATCHED_ALLREDUCE = vars(dist.ProcessGroup)["allreduce"]


def run(folder, function, *, choices=("8", "8"), far=(), before=lambda rank: None):
    """Each rank's result. A choice of None is a rank that knows nothing of pieces."""

    def saving(rank):
        pieces._is_far = lambda store: rank in far  # A stand-in for a long link.
        before(rank)
        if choices[rank]:
            os.environ[pieces.SETTING] = choices[rank]
            pieces.patch(DistributedDataParallel)
        dist.init_process_group("gloo")
        torch.save(function(rank), folder / f"{rank}.pt")
        dist.destroy_process_group()

    with on_hosts("abc"[: len(choices)], folder, saving) as world:
        world.succeed()
    return [torch.load(folder / f"{rank}.pt") for rank in range(len(choices))]


def collectives(action):
    """How many Gloo has been given."""
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    action()
    return count() - before


def whole_numbers(rank, *shape):
    return torch.randint(1000, shape, generator=torch.Generator().manual_seed(rank)).float()


def pieces_of_one_sum(rank):
    values = torch.ones(9 * MIB)
    count = collectives(lambda: dist.all_reduce(values))
    assert (values == dist.get_world_size()).all()
    return count


@pytest.mark.parametrize(
    ("choices", "far", "expected"),
    [
        (("auto", "auto", "auto"), [2], 8),
        (("auto", "auto"), [], 1),
        (("3", "3"), [], 3),
        (("auto", None), [0], 1),
        ((None, "8", "8"), [], 1),
        (("4", "8"), [], 1),
    ],
)
def test_ranks_cut_alike_or_not_at_all(tmp_path, choices, far, expected):
    assert run(tmp_path, pieces_of_one_sum, choices=choices, far=far) == [expected] * len(choices)


@pytest.mark.parametrize(("choice", "expected"), [("auto", 1), ("8", 8)])
def test_a_torch_that_was_not_tried_is_cut_only_on_request(tmp_path, choice, expected):
    def newer(rank):
        torch.__version__ = "3.0.0a0+git" if rank else torch.__version__

    assert run(tmp_path, pieces_of_one_sum, choices=[choice] * 2, far=[1], before=newer) == [expected] * 2


def test_a_group_that_connects_lazily_is_left_alone(tmp_path):
    def lazy(rank):
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"

    assert run(tmp_path, pieces_of_one_sum, before=lazy) == [1, 1]


def test_ranks_vote_again_when_they_regroup(tmp_path):
    def regroup(rank):
        counts = [pieces_of_one_sum(rank)]
        dist.destroy_process_group()
        if rank:
            dist.ProcessGroupGloo.__init__ = UNPATCHED_INIT
            dist.ProcessGroup.allreduce = UNPATCHED_ALLREDUCE
        dist.init_process_group("gloo", init_method=(tmp_path / "again").as_uri())
        return [*counts, pieces_of_one_sum(rank)]

    assert run(tmp_path, regroup) == [[8, 1], [8, 1]]


class Marked(torch.Tensor):
    pass


def test_every_kind_of_all_reduce_gives_what_it_gave_whole(tmp_path):
    def reduce(rank):
        pair, world = dist.new_group([0, 2]), dist.group.WORLD
        odd, turned = whole_numbers(rank, 3 * MIB + 7), whole_numbers(rank, 1024, 600).t()
        found = {
            "odd": (odd.clone(), dist.all_reduce),
            "small": (odd[:MIB].clone(), dist.all_reduce),
            "offset": (odd.clone()[5:], dist.all_reduce),
            "turned": (turned, dist.all_reduce),
            "parameter": (nn.Parameter(odd.clone()), dist.all_reduce),
            "subclass": (odd.clone().as_subclass(Marked if rank else torch.Tensor), dist.all_reduce),
            "complex": (odd * 1j, dist.all_reduce),
            "largest": (odd.long(), lambda values: dist.all_reduce(values, dist.ReduceOp.MAX)),
            "pair": (odd.clone(), lambda values: rank == 1 or dist.all_reduce(values, group=pair)),
            "bare": (odd.clone(), lambda values: world.allreduce(values).wait()),
            "named": (
                odd.clone(),
                lambda values: world.allreduce(tensor=values, op=dist.ReduceOp.MIN).wait(),
            ),
            "sparse": (odd.relu_().sub(998).relu().to_sparse(), dist.all_reduce),
        }
        counts = {name: collectives(lambda: call(values)) for name, (values, call) in found.items()}  # noqa: B023
        return counts, {
            name: values.detach().to_dense().as_subclass(torch.Tensor) for name, (values, _) in found.items()
        }

    whole = run(tmp_path, reduce, choices=[None] * 3)
    cut = run(tmp_path, reduce, choices=["8"] * 3)

    assert [cut[0][0][name] for name in ("small", "turned", "odd", "named", "largest")] == [1, 2, 3, 3, 6]
    for (_, found), (_, expected) in zip(cut, whole, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_an_asynchronous_all_reduce_can_be_polled_timed_and_chained(tmp_path):
    polled = FORK.Event()

    def reduce(rank):
        values = torch.ones(4 * MIB)
        assert rank == 0 or polled.wait(DEADLINE)
        work = dist.all_reduce(values, async_op=True)
        if rank == 0:
            assert not work.is_completed()
            with pytest.raises(RuntimeError, match="timed out"):
                work.wait(timedelta(milliseconds=10))
            polled.set()
        (result,) = work.get_future().wait()
        assert isinstance(work, pieces.Pieces)
        assert work.wait(30.0)
        work.synchronize()
        assert work.exception() is None
        assert work.is_completed()
        assert work.result()[0] is result is values
        return values.unique().tolist()

    assert run(tmp_path, reduce) == [[2], [2]]


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(30, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 1))


def train(model, rank, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, step, rank).backward()
        optimizer.step()


def plain(rank, **options):
    train(model := DistributedDataParallel(new_model(), **options), rank)
    return model


def with_unused(rank):
    return plain(rank, find_unused_parameters=True, gradient_as_bucket_view=True)


def static(rank):
    return plain(rank, static_graph=True)


def copied(rank):
    model = copy.deepcopy(DistributedDataParallel(new_model()))
    gc.collect()
    train(model, rank)
    return model


def uneven(rank):
    model = DistributedDataParallel(new_model())
    with model.join(divide_by_initial_world_size=False):
        train(model, rank, steps=2 + rank)
    return model


def compressed(rank):
    os.environ.update(ranks.compression(settings(job_compression="fp16")))
    compression.patch(DistributedDataParallel)
    return plain(rank)


def moved(rank):
    model = DistributedDataParallel(new_model())
    model._update_process_group(dist.new_group())
    model._update_process_group(dist.group.WORLD)
    train(model, rank)
    return model


def compiled(rank):
    model = DistributedDataParallel(new_model())

    @torch.compile(backend="eager")
    def step(size):
        model(torch.ones(30) * rank).sum().backward()
        dist.all_reduce(torch.ones(size), async_op=True).wait()

    for size in (5, 3 * MIB, 4 * MIB):
        step(size)
    torch.optim.SGD(model.parameters(), lr=0.001).step()
    return model


@pytest.mark.parametrize("way", [plain, with_unused, static, copied, uneven, compressed, moved, compiled])
def test_ddp_sends_its_buckets_in_pieces_and_learns_the_same(tmp_path, way):
    def learn(rank):
        weights = {}
        return collectives(lambda: weights.update(way(rank).state_dict())), weights

    (whole, expected), _ = run(tmp_path, learn, choices=[None, None])

    for cut, found in run(tmp_path, learn):
        assert cut >= whole + 3
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_hook_in_cpp_still_works(tmp_path):
    def learn(rank):
        model = DistributedDataParallel(new_model())
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        train(model, rank)
        return pieces_of_one_sum(rank), model.state_dict()

    (cut, found), _ = run(tmp_path, learn)
    (whole, expected), _ = run(tmp_path, learn, choices=[None, None])

    assert (cut, whole) == (8, 1)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("caller", ["script", "ddp"])
def test_a_lost_peer_is_an_error(tmp_path, caller):
    def outlive(rank):
        os.environ[pieces.SETTING] = "8"
        pieces.patch(DistributedDataParallel)
        dist.init_process_group("gloo")
        model = plain(rank)
        assert pieces_of_one_sum(rank) == 8
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"by peer|Broken pipe"):
                train(model, rank) if caller == "ddp" else dist.all_reduce(torch.ones(4 * MIB))

    with on_hosts("ab", tmp_path, outlive) as world:
        world.succeed()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"node_gpus": 0}, None),
        ({"node_gpus": 0, "job_gloo_pieces": "auto"}, "auto"),
        ({"node_gpus": 0, "job_gloo_pieces": 1}, None),
        ({"node_gpus": "all", "job_gloo_pieces": "Auto"}, None),
        ({"node_gpus": "all", "job_gloo_pieces": 4}, "4"),
    ],
)
def test_nothing_is_cut_by_default_and_auto_leaves_nodes_with_gpus_alone(given, expected):
    assert ranks.environment(fleet(**given).leader).get(pieces.SETTING) == expected
