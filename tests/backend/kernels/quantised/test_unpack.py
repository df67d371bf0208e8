import pytest
import torch

from support.comfyui.workflows import error
from support.seeded.quantised import gguf_bytes
from warmstart.kernels.quantised import gguf_blocks
from warmstart.kernels.quantised.gguf_blocks import BlockType

gguf = pytest.importorskip("gguf")
pytest.importorskip("triton")
from warmstart.kernels.quantised.unpack import unpack  # noqa: E402


def packed(kind, rows=21):
    width = 512 if kind.name.endswith("K") else 352
    return gguf_bytes(kind.name, (rows, width), torch.Generator().manual_seed(0))


@pytest.mark.parametrize("kind", BlockType)
def test_reference_has_the_bits_of_the_gguf_package(kind):
    data, theirs = packed(kind), gguf.GGMLQuantizationType[kind.name]
    assert kind.value == gguf.GGML_QUANT_SIZES[theirs]
    expected = torch.from_numpy(gguf.quants.dequantize(data.numpy(), theirs))
    ours = gguf_blocks.unpack(data, kind, torch.float32, None, None, torch.float32)
    assert expected.std() > 0 and torch.equal(ours, expected)


@pytest.mark.usefixtures("loops")
@pytest.mark.parametrize("rank", [0, 4, 80])
@pytest.mark.parametrize("kind", BlockType)
def test_kernel_unpacks_and_adds_a_lora(device, launcher, dtype, kind, rank):
    data = packed(kind).to(device)
    shapes = (len(data), rank), (rank, kind.width(data))
    factors = [torch.randn(s, device=device).to(dtype) / 8 if rank else None for s in shapes]
    for work in (torch.float16, torch.float32):
        arguments = data, kind, work, *factors, dtype
        distance = error(unpack(launcher, *arguments), gguf_blocks.unpack(*arguments))
        assert distance < torch.finfo(dtype).eps
