"""The text encoders of Z-Image, Qwen-Image and Wan, at full size and tiny. Importing it adds them
to `models.FILES`.
"""

import io
import json
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch

from . import models, quantised

TINY_WIDTH = 64
_SENTENCE = "The quick brown fox jumps over the lazy dog, 0123456789."


@dataclass(frozen=True)
class Encoder:
    kind: str  # its name in comfy.sd.TEModel
    clip_type: str  # as Load CLIP is told
    key: str  # under which ComfyUI looks for other settings than the real ones
    scaled: bool  # its template has it in scaled fp8
    settings: dict = field(default_factory=dict)
    tower: dict = field(default_factory=dict)

    def narrowed(self):
        """Inside this, ComfyUI builds the vision tower with our settings."""
        from comfy.text_encoders import qwen_vl

        tower = qwen_vl.Qwen2VLVisionTransformer
        return mock.patch.object(qwen_vl, tower.__name__, lambda **it: tower(**it | self.tower))


_LLAMA = dict(
    hidden_size=TINY_WIDTH, intermediate_size=128, num_hidden_layers=3, num_attention_heads=2,
    num_key_value_heads=1,
)  # fmt: skip
_T5 = dict(d_model=TINY_WIDTH, d_ff=128, num_heads=2, num_layers=3, vocab_size=128)
_TOWER = dict(hidden_size=64, intermediate_size=128, num_heads=2, num_layers=2)
_QWEN3 = partial(Encoder, "QWEN3_4B", "lumina2", "qwen3_4b", False)
_QWEN_VL = partial(Encoder, "QWEN25_7B", "qwen_image", "qwen25_7b", True)
_UMT5 = partial(Encoder, "T5_XXL", "wan", "umt5xxl", True)
ENCODERS = {
    "qwen3_4b": _QWEN3(),
    "qwen25_vl": _QWEN_VL(),
    "umt5": _UMT5(),
    "tiny_qwen3_4b": _QWEN3(_LLAMA),
    "tiny_qwen25_vl": _QWEN_VL(_LLAMA, _TOWER),
    "tiny_umt5": _UMT5(_T5),
}


def _shapes(encoder):
    from comfy.text_encoders import llama, t5

    settings, build = encoder.settings, llama.Qwen3_4B
    if encoder.kind == "T5_XXL":
        real = json.loads(Path(t5.__file__).with_name("umt5_config_xxl.json").read_text())
        settings, build = real | settings, t5.T5
    elif encoder.kind == "QWEN25_7B":
        build = llama.Qwen25_7BVLI
    with encoder.narrowed():
        return models._shapes(build(settings, None, torch.device("meta"), models._ops()))


for _name, _it in ENCODERS.items():
    models.FILES[_name] = ("text_encoders", partial(_shapes, _it), torch.bfloat16)


@cache
def _vocabulary():
    """Wan's file holds its tokenizer. This one knows single letters."""
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([_SENTENCE]), model_writer=(file := io.BytesIO()), model_type="char",
        pad_id=0, eos_id=1, unk_id=2, bos_id=-1, normalization_rule_name="identity", minloglevel=2,
    )  # fmt: skip
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def pack(name, key, tensor):
    """The tensors that the template's file has for one weight."""
    if not ENCODERS[name].scaled:
        return {key: tensor}
    stored = quantised._pack(quantised.FORMATS["scaled"], key, tensor, "relative_attention")
    return stored | ({"spiece_model": _vocabulary()} if key == "shared.weight" else {})


def load(path):
    """By the stock loader, which is told what it would not recognise in a tiny file."""
    import comfy.sd

    encoder = ENCODERS[Path(path).stem]
    clip_type, kind = comfy.sd.CLIPType[encoder.clip_type.upper()], comfy.sd.TEModel[encoder.kind]
    options = {f"{encoder.key}_model_config": encoder.settings}
    t5 = mock.patch.object(comfy.sd, "t5xxl_detect", _stored_as)
    with encoder.narrowed(), t5, mock.patch.object(comfy.sd, "detect_te_model", lambda _: kind):
        return comfy.sd.load_clip([str(path)], clip_type=clip_type, model_options=options)


def _stored_as(files):
    from comfy.text_encoders import sd3_clip

    return sd3_clip.t5_xxl_detect(files[0])
