"""DiLoCo's parts that need no process: quantisation, the pieces, the outer step and the schedule."""

import math
from collections import Counter
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode

from wiretrain_torch.diloco import layout, schedule
from wiretrain_torch.diloco.alike import checksums
from wiretrain_torch.diloco.outer import Outer, mean_of
from wiretrain_torch.diloco.quantise import BLOCK, decode, encode
from wiretrain_torch.diloco.rule import MEAN, Rule, rule_for
from wiretrain_torch.diloco.schedule import Schedule, Times
from wiretrain_torch.diloco.weights import Weights


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.01), (4, 0.2), (2, 0.4)])
def test_codes_take_their_bits_and_keep_any_scale(bits, error):
    numbers = torch.randn(3, BLOCK) * torch.tensor([[1e-6], [0], [1e6]])

    quantised = encode(numbers.flatten(), bits)

    assert quantised.nbytes == 3 * (BLOCK * bits // 8 + 2)
    assert ((decode(quantised).view(3, -1) - numbers).norm(dim=1) <= error * numbers.norm(dim=1)).all()


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_what_is_left_out_shrinks_even_if_one_number_is_huge(bits):
    left = torch.cat([torch.tensor([1000.0]), torch.ones(BLOCK - 1)])

    assert (left - decode(encode(left, bits))).norm() < left.norm()


def outer_of(*tensors, hidden=(), pieces=1):
    outer = Outer(Weights(tensors, None, lambda _: 0), layout.pack(tensors, set(map(id, hidden)), pieces))
    outer.rebase()
    return outer


def meet(outers, shares, *, bits=8, rule=MEAN, meanwhile=lambda: None):
    sent = [outer.send(outer.pieces, bits) for outer in outers]
    meanwhile()
    means = {n: mean_of(zip((updates[n] for updates in sent), shares, strict=True)) for n in sent[0]}
    for outer, own in zip(outers, sent, strict=True):
        outer.step(means, own, rule)
        outer.settle(outer.pieces)


def test_pieces_reach_into_any_layout():
    def blank():
        tensors = [
            torch.zeros(40, 3, 4, 5).to(memory_format=torch.channels_last),
            torch.zeros(0),
            torch.zeros(()),
        ]
        return [*tensors, torch.zeros(7, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.complex64)]

    source, target = [torch.randn_like(each) for each in blank()], blank()

    for piece in layout.pack(source, (), 8):
        Weights(target, None, lambda _: 0).write(piece, Weights(source, None, lambda _: 0).read(piece))

    assert all(map(torch.equal, source, target))
    assert checksums(target) == checksums(each.contiguous() for each in source) != checksums(blank())
    assert len(set(checksums([torch.tensor([1, 2]), torch.tensor([2, 1])]))) == 2


@given(
    st.lists(st.tuples(st.integers(1, 60_000), st.integers(1, 3000), st.booleans()), min_size=1),
    st.integers(1, 24),
)
def test_pieces_cover_the_model_evenly_and_hidden_matrices_stay_whole(shapes, multiple):
    tensors = [torch.empty(rows, columns, device="meta") for rows, columns, _ in shapes]
    hidden = {id(tensor) for tensor, (*_, is_hidden) in zip(tensors, shapes, strict=True) if is_hidden}

    pieces = layout.pack(tensors, hidden, multiple)

    members = sorted(
        (m, stack.kind.shape[0]) for piece in pieces for stack in piece.stacks for m in stack.members
    )
    reached = Counter()
    for (index, first_row), rows in members:
        assert first_row == reached[index]
        assert rows == len(tensors[index]) or id(tensors[index]) not in hidden
        reached[index] += rows
    assert list(reached.values()) == list(map(len, tensors))
    largest = max([layout.PIECE, *(tensor.numel() for tensor in tensors if id(tensor) in hidden)])
    assert max(piece.size for piece in pieces) <= layout.PIECE + largest + BLOCK * len(members)


def test_embeddings_and_the_output_layer_are_not_hidden():
    model = nn.Sequential(
        nn.Embedding(9, 4), nn.Conv2d(4, 4, 3), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 9)
    )
    model.positions = nn.Parameter(torch.zeros(5, 4))

    assert layout.hidden_matrices([model]) == {id(model[1].weight), id(model[3].weight)}


def test_the_rule_suits_an_adapter_and_muon():
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 4), nn.Linear(4, 64))

    assert rule_for(list(model.parameters()), [model]) == Rule()
    assert rule_for(list(model[1:].parameters()), [model]) == Rule(momentum=0)
    muon = torch.optim.Muon(model[0].parameters())
    assert not rule_for(muon.param_groups[0]["params"], [model]).flattens


def moved_by(moves, rule, *, is_hidden):
    models = [torch.zeros_like(move) for move in moves]
    outers = [outer_of(model, hidden=[model] * is_hidden) for model in models]
    torch._foreach_add_(models, moves)
    meet(outers, [1 / len(moves)] * len(moves), rule=rule)
    return outers[0].states[0][0, : moves[0].numel()].view_as(moves[0])


@pytest.mark.parametrize("shape", [(24, 64), (64, 24), (24, 4, 4, 4)])
def test_a_hidden_matrix_moves_along_the_polar_factor_of_the_mean_as_far_as_the_hosts_did(shape):
    moves = [
        torch.randn(shape) * torch.linspace(0.1, 1, shape[0]).view(-1, *[1] * (len(shape) - 1))
        for _ in range(4)
    ]
    left, _, right = torch.linalg.svd(sum(moves).flatten(1), full_matrices=False)

    moved = moved_by(moves, Rule(), is_hidden=True)

    assert torch.cosine_similarity(moved.flatten(), (left @ right).flatten(), dim=0) > 0.98
    assert abs(moved.norm() / moves[0].norm() - 1.5) < 0.12  # With Nesterov's look ahead.


def test_moves_that_oppose_each_other_are_not_blown_up():
    move = torch.randn(512)

    assert moved_by([move, -0.9 * move], Rule(momentum=0), is_hidden=False).norm() < 0.08 * move.norm()


@pytest.mark.parametrize("bits", [8, 2])
def test_rounds_lose_no_work_and_keep_the_steps_that_were_made_meanwhile(bits):
    models, moves = [torch.zeros(3000), torch.zeros(3000)], torch.randn(2, 2, 3000)
    outers = [outer_of(model, pieces=3) for model in models]
    torch._foreach_add_(models, list(moves[0]))

    meet(outers, [0.75, 0.25], bits=bits, meanwhile=lambda: torch._foreach_add_(models, list(moves[1])))
    for _ in range(39):
        meet(outers, [0.75, 0.25], bits=bits)

    assert all(torch.equal(outers[0].states[number], state) for number, state in outers[1].states.items())
    made = 0.75 * moves[:, 0].sum(0) + 0.25 * moves[:, 1].sum(0)
    torch.testing.assert_close(0.75 * models[0] + 0.25 * models[1], made, atol=1e-4, rtol=0)
    assert (models[1] - made).norm() < {8: 1e-4, 2: 0.1}[bits] * made.norm()


def test_a_model_of_16_bits_keeps_changes_that_are_too_small_for_it_in_any_one_round():
    models = [torch.ones(8, dtype=torch.bfloat16) for _ in range(4)]
    outers = list(map(outer_of, models))

    for _ in range(40):
        models[0] += 2**-7  # The least that it can.
        meet(outers, [0.25] * 4)

    assert [model[0].item() for model in models] == [1 + 10 * 2**-7] * 4


def test_a_tensor_that_no_host_trains_stays_as_it_is():
    frozen, trained = torch.randn(30, 30), torch.zeros(30, 30)
    outer, before = outer_of(frozen, trained, hidden=[frozen, trained]), frozen.clone()

    for _ in range(3):
        trained += torch.randn(30, 30)
        meet([outer], [1.0], bits=2, rule=Rule())

    assert torch.equal(frozen, before)


class Calls(TorchFunctionMode):
    """Those that on a GPU wait for it, or copy to or from it."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, _, args=(), kwargs=None):
        name = function.__name__
        self.counts["waits"] += name in ("item", "tolist", "equal", "cpu", "__float__", "__bool__", "__int__")
        self.counts["copies"] += name in ("to", "copy_", "_foreach_copy_")
        return function(*args, **(kwargs or {}))


def test_the_waits_for_the_device_and_the_copies_do_not_grow_with_the_number_of_tensors():
    def counts(layers):
        tensors = [torch.randn(shape) for _ in range(layers) for shape in ((32, 32), (32,), (64, 32))]
        outer = outer_of(*tensors, hidden=[each for each in tensors if each.dim() == 2], pieces=layout.PARTS)
        with Calls() as calls:
            outer.wait = lambda: calls.counts.update(["waits"])
            meet([outer], [1.0], rule=Rule())
        return calls.counts

    few, many = counts(16), counts(512)

    assert few == many
    assert 0 < many["waits"] < layout.PARTS < many["copies"]


@given(st.integers(1, 8), st.integers(1, 40))
def test_each_part_has_one_turn_in_each_interval(parts, every):
    planned = Schedule(parts, every)

    turns = [planned.advance() for _ in range(2 * every)]

    assert [part for due in turns for part in due] == 2 * list(range(parts))
    assert max(map(len, turns)) == math.ceil(parts / every)


def intervals(times_at, steps=3000):
    """The interval at each step."""
    planned, found = Schedule(8, None), []
    for step in range(steps):
        for _ in planned.advance():
            planned.hear(Times(*times_at(step)))
        found.append(planned.every)
    return found


def test_auto_takes_the_fewest_steps_that_hide_the_link_and_the_work():
    assert intervals(lambda _: (0.1, 1, 0.001))[-1] == 96
    assert intervals(lambda _: (0.1, 0.01, 0.0135))[-1] == 16
    assert intervals(lambda _: (10, 0.01, 0.001))[-1] == schedule.SHORTEST


def test_auto_ignores_the_warm_up_of_a_gpu():
    assert set(intervals(lambda step: (0.01, 0.001, 0.5 if step < 9 else 0.0001))) == {schedule.SHORTEST}


def test_auto_starts_short_grows_by_steps_and_has_a_ceiling():
    found = intervals(lambda _: (0.01, 100, 0))

    assert all(every <= max(schedule.SHORTEST, (step + 1) // 2) for step, every in enumerate(found))
    assert all(later <= 2 * every for every, later in pairwise(found))
    assert found[-1] == schedule.LONGEST


def test_auto_follows_a_link_that_changes_but_not_its_noise():
    def chosen(first, then):
        return intervals(lambda step: (0.1, first if step < 1500 else then, 0.001))[-1]

    assert [chosen(1, 0.9), chosen(1, 0.25), chosen(0.25, 1)] == [96, 24, 96]
