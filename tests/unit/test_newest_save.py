"""Which save a restart names as the newest, and the path that `{checkpoint}` becomes."""

import pytest

from .mirrors import archive


@pytest.fixture(autouse=True)
def first_step(trainers):
    trainers.step()


def test_a_last_model_without_its_optimizer_is_not_resumed_from(trainers):
    trainers.save({"ckpt-5.pt": archive("both" * 5), "last.pt": archive("1")})
    trainers.step()
    trainers.restart("abc")

    assert trainers.resumes == "ckpt-5.pt"


@pytest.mark.parametrize(
    ("names", "path"),
    [
        ("ckpt.pt best.pt meta.json", "ckpt.pt"),
        ("ckpt-1.pt ckpt-2.pt", "ckpt-2.pt"),
        ("generator.pt discriminator.pt", "."),
        ("checkpoint-10/model.safetensors checkpoint-9/model.safetensors model.safetensors", "checkpoint-10"),
        ("adapter/adapter_config.json adapter/adapter_model.safetensors", "adapter"),
        (
            "version_0/checkpoints/epoch=0-step=5.ckpt version_0/checkpoints/last.ckpt",
            "version_0/checkpoints/last.ckpt",
        ),
        ("last.ckpt epoch=0-step=5.ckpt", "epoch=0-step=5.ckpt"),
        ("epoch_10.pt latest.pt", "latest.pt"),
        ("latest_g.pt latest_d.pt", "."),
        ("checkpoint-100/model.pt latest/model.pt", "latest"),
        ("state/__0_0.distcp state/.metadata", "state"),
        ("bert-epoch3/checkpoint-200/model.pt", "bert-epoch3/checkpoint-200"),
        ("checkpoint-20/global_step20/model.pt", "checkpoint-20"),
        ("42/epoch3/step_5/state/0/model.pt", "42/epoch3/step_5"),
        ("run-epoch3/500/model.pt", "run-epoch3/500"),
        ("gpt-step=7-loss=2.1/model.pt", "gpt-step=7-loss=2.1"),
    ],
)
def test_the_path_of_the_newest_save_is_its_folder_or_its_file(trainers, names, path):
    trainers.save(dict.fromkeys(names.split(), archive("1")))
    trainers.step()
    trainers.restart("abc")

    assert trainers.resumes == path
