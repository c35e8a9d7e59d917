"""What an island makes of the models, optimizers and inputs that scripts bring."""

from types import SimpleNamespace

import pytest
import torch

from wiretrain_node.patches import optimizers
from wiretrain_node.patches.islands import batches, hooks, island, sharing


@pytest.fixture
def warnings(monkeypatch):
    told = []
    for module in (optimizers, batches, sharing):
        monkeypatch.setattr(module, "tell", lambda **event: told.extend(event.values()))
    monkeypatch.setenv("WIRETRAIN_ISLAND", "1")
    return told


def stepped(kind, width=8, **options):
    model = torch.nn.Linear(width, width)
    optimizer = kind(model.parameters(), **options)
    model(torch.ones(width)).sum().backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "RMSprop", "Adafactor", "Adagrad"])
def test_torchs_optimizers_keep_no_copy_of_the_weights(warnings, kind):
    optimizers.warn_of_copies(stepped(getattr(torch.optim, kind)), "job_islands")

    assert warnings == []


def test_an_optimizer_with_a_copy_is_warned_of(warnings):
    optimizer = stepped(torch.optim.AdamW)
    for parameter, state in optimizer.state.items():
        state["slow"] = parameter.detach().clone()

    optimizers.warn_of_copies(optimizer, "job_islands")

    assert "a copy of the weights as `slow`" in warnings[0]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW4bit"])
def test_a_quantised_state_is_no_copy(warnings, kind):
    import torchao.optim

    with torch.compiler.set_stance("force_eager"):
        optimizers.warn_of_copies(stepped(getattr(torchao.optim, kind), width=128), "job_islands")

    assert warnings == []


def test_an_optimizers_model_is_found_with_what_other_optimizers_hold_of_it_and_what_none_does():
    model, other = (torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in "abc")) for _ in "ab")
    model.append(torch.nn.BatchNorm1d(2, affine=False))
    last, first, unrelated = (torch.optim.SGD(each.parameters()) for each in (model[2], model[0], other))

    found = sharing.find(last, [unrelated, last, first])

    assert list(map(id, found.tensors)) == [id(model[0].weight), id(model[2].weight)]
    assert list(map(id, found.frozen())) == list(map(id, [model[1].weight, *model[3].buffers()]))


def test_a_first_step_that_was_skipped_does_not_pass_for_a_checkpoint():
    adam = stepped(torch.optim.AdamW)
    for state in adam.state.values():
        state["step"].zero_()

    assert optimizers.steps_before([adam]) == 0
    assert optimizers.steps_before([stepped(torch.optim.SGD, momentum=0.9)]) is None


def test_only_the_whole_step_of_an_optimizer_that_shards_its_state_counts(monkeypatch):
    inner, counted = stepped(torch.optim.SGD), []
    stand_in_zero = SimpleNamespace(optim=inner)
    monkeypatch.setattr(
        island, "Island", lambda: SimpleNamespace(after_step=lambda each, _: counted.append(each))
    )
    step = hooks._stepper({0: stand_in_zero, 1: inner})

    step(inner)
    step(stand_in_zero)

    assert counted == [stand_in_zero]


def test_a_frozen_base_in_the_optimizer_is_warned_of(warnings):
    sharing.check([torch.ones(1000), torch.ones(10, requires_grad=True)])

    assert "is frozen" in warnings[0]


class ByName(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(100, 4)

    def forward(self, *, input_ids):
        return self.embedding(input_ids)


def digest(step, *, is_comparable=True):
    first = batches.FirstBatches(is_comparable=is_comparable)
    for number in range(batches.STEPS + 1):
        step(number)
        first.end_step()
    return first.digest


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_the_batches_of_a_compiled_model_that_takes_them_by_name_are_told_apart(warnings):
    model = torch.compile(ByName(), backend="eager")

    first, same, other = (
        digest(lambda n, at=at: model(input_ids=torch.tensor([at + n]))) for at in (0, 0, 50)
    )

    assert first == same != other
    assert warnings == []


def test_batches_that_cannot_be_compared_are_warned_of(warnings):
    model = ByName()

    digest(lambda _: None)
    digest(lambda n: model(input_ids=torch.tensor([n])), is_comparable=False)

    assert warnings == [batches.UNCHECKED] * 2
