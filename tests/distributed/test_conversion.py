"""`convert` on several ranks, against one process."""

import os
from unittest import mock

import pytest
import torch.distributed as dist
from safetensors.torch import load_file

import ranks
from cqsa_conversion import ConversionError
from cqsa_conversion.convert import convert
from cqsa_conversion.evaluation import run
from cqsa_conversion.text.curriculum import Curriculum
from cqsa_conversion.training import loop
from data_parallel import accelerate_on
from teachers import save_teacher
from tiny import assert_same

OPTIONS = {"tokens": 2560, "window": 4}
FSDP = {"FSDP_VERSION": "2", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}


def stopped_and_resumed(source, out, sharded, device):
    """Gives the steps that ran after the stop. A batch is made a step ahead."""
    started, batch = [], Curriculum.batch

    def stopping(self, step, stage):
        started.append(step)
        if len(started) == 8:
            raise ConversionError("stop")
        return batch(self, step, stage)

    with (
        accelerate_on(device, **FSDP)
        if sharded
        else mock.patch.dict(os.environ, ACCELERATE_USE_CPU=str(device == "cpu")),
        mock.patch.multiple(loop, CHECKPOINT_SECONDS=0, CHECKPOINT_SHARE=1e9),
        mock.patch.multiple(run, CPU_EFFORT=(64, (32,), 0), GPU_EFFORT=(64, (32,), 0)),
        mock.patch.object(Curriculum, "batch", stopping),
    ):
        assert loop.make_accelerator().is_fsdp2 == sharded
        with pytest.raises(ConversionError, match="stop"):
            convert(source, out, **OPTIONS)
        dist.barrier()
        report = convert(source, out, **OPTIONS)
    assert (report.evaluation is None) == (dist.get_rank() > 0)
    return started[8:]


@pytest.fixture
def source(tmp_path):
    return save_teacher(tmp_path / "llama", num_hidden_layers=2, max_position_embeddings=32)


@pytest.mark.usefixtures("brief_evaluation")
@pytest.mark.parametrize(("size", "sharded"), [(3, False), (2, True)], ids=["ddp", "fsdp2"])
@pytest.mark.slow
def test_ranks_convert_and_resume_as_one_process_does(size, sharded, source, tmp_path):
    convert(source, tmp_path / "alone", **OPTIONS, device="cpu")
    assert ranks.run(size, stopped_and_resumed, source, tmp_path / "shared", sharded, "cpu") == [[5, 6, 7, 8, 9]] * size
    assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("shared", "alone")))
    assert not (tmp_path / "shared.unfinished").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_on_nccl(sharded, source, tmp_path):
    assert ranks.run_on_gpu(stopped_and_resumed, source, tmp_path / "out", sharded, "cuda") == [[5, 6, 7, 8, 9]]
