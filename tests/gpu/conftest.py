import pytest
import torch

from tests.system.plans import Plan
from tests.system.rig import rig_for


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        # A skip would let `make test-gpu` pass without having tested anything.
        pytest.fail(
            f"No GPU: torch {torch.__version__} finds no CUDA device. "
            "These tests need an NVIDIA GPU, its driver and a CUDA build of torch.",
            pytrace=False,
        )


@pytest.fixture
def rig(gpu, tmp_path, request):
    variables = {"node_gpus": 1, "job_env": {"NCCL_DEBUG": "INFO"}, **getattr(request, "param", {})}
    with rig_for(Plan.of_linked_nodes(**variables), tmp_path) as rig:
        yield rig
