"""DiLoCo's parts that need no process: quantisation, the vector of weights and the schedule."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wiretrain_torch import outer
from wiretrain_torch.quantise import BLOCK, decode, encode
from wiretrain_torch.schedule import Report, Schedule
from wiretrain_torch.weights import Weights, checksum


@pytest.mark.parametrize(("bits", "error"), [(8, 0.01), (4, 0.2), (2, 0.4)])
def test_codes_take_their_bits_and_keep_any_scale(bits, error):
    torch.manual_seed(0)
    numbers = torch.randn(3, BLOCK) * torch.tensor([[1e-6], [0], [1e6]])

    quantised = encode(numbers.flatten()[:-5], bits)

    assert quantised.nbytes == 3 * (BLOCK * bits // 8 + 4)
    numbers[-1, -5:] = 0
    assert ((decode(quantised).view(3, -1) - numbers).norm(dim=1) <= error * numbers.norm(dim=1)).all()


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_what_is_left_out_shrinks_even_if_one_number_is_huge(bits):
    left = torch.cat([torch.tensor([1000.0]), torch.ones(BLOCK - 1)])

    assert (left - decode(encode(left, bits))).norm() < left.norm()


def test_ranges_of_the_vector_reach_into_any_layout():
    tensors = [torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.zeros(0), torch.zeros(())]
    tensors += [torch.zeros(7, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.complex64)]
    weights, values = Weights(tensors), torch.arange(132.0)

    for span in (slice(0, 50), slice(50, 123), slice(123, 132)):
        weights.write(span, values[span])

    assert torch.equal(weights.read(slice(0, weights.count)), values)
    assert torch.equal(tensors[0], values[:120].view(2, 3, 4, 5))
    assert checksum(tensors[0]) == checksum(values[:120]) != checksum(values[1:121])


def test_what_a_model_of_16_bits_cannot_hold_is_not_sent_as_its_own_move():
    model, span = torch.ones(8, dtype=torch.bfloat16), slice(0, 8)
    own = outer.Outer(Weights([model]), outer.UNCHANGED_SCRIPT, model.device)
    own.rebase()
    others = encode(torch.full((8,), -(2**-7)), 8)

    for _ in range(40):
        sent = own.send(span, 8)
        own.write(span, own.apply(span, [(sent.quantised, 0.75), (others, 0.25)], sent, plain=True))

    assert model.tolist() == [1 + 10 * 2**-7] * 8


@given(st.integers(1, 5 * outer.CHUNK), st.integers(1, 9))
def test_chunks_cover_the_model_and_none_is_large(count, parts):
    chunks = [chunk for part in outer.split(count, parts) for chunk in part]

    assert [chunk.start for chunk in chunks] + [count] == [0] + [chunk.stop for chunk in chunks]
    assert max(chunk.stop - chunk.start for chunk in chunks) <= outer.CHUNK


@given(st.integers(1, 8), st.integers(1, 40))
def test_each_part_has_one_turn_in_each_interval(parts, every):
    schedule = Schedule(parts, every)

    turns = [schedule.advance() for _ in range(2 * every)]

    assert [part for due in turns for part in due] == 2 * list(range(parts))
    assert max(map(len, turns)) == math.ceil(parts / every)


def chosen(*rounds):
    schedule = Schedule(8, None)
    for reports in rounds:
        for _ in range(16):
            schedule.hear([Report(*each, jumped=0) for each in reports])
    return schedule.every


def test_auto_takes_the_fewest_steps_that_hide_the_link_and_the_work():
    assert chosen([(0.1, 1, 0.001)] * 2) == 96
    assert chosen([(0.1, 0.01, 0.0135)] * 2) == 16
    assert chosen([(10, 0.01, 0.001)] * 2) == 1


def test_auto_does_not_take_the_wait_for_a_slow_host_for_a_slow_link():
    assert chosen([(0.1, 9, 0.001), (0.2, 1, 0.001)]) == 48


def test_auto_follows_a_link_that_changes_but_not_its_noise():
    slow, less_slow, fast = ([(0.1, seconds, 0.001)] * 2 for seconds in (1, 0.9, 0.25))

    assert [chosen(slow, less_slow), chosen(slow, fast), chosen(fast, slow)] == [96, 24, 96]
