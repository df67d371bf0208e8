"""ComfyUI's transformer families, at full size and tiny: their settings, latents and prompts.

Tiny ones keep the real head size. A name with `short_` has the real width and few blocks, and one
such as `h3_4_blocks` says how many.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

TOKENS = -1  # in a shape, the prompt's length


@dataclass(frozen=True)
class Architecture:
    config: str  # its class in comfy.supported_models
    settings: dict
    #: A latent's shape without the batch, from height, width and frames.
    latent: Callable[[int, int, int], tuple[int, ...]]
    text: int  # the width of the text encoder's tokens
    #: What else is in its conditioning: a shape for each seeded tensor, and other values as such.
    options: dict = field(default_factory=dict)
    tokens: int = 0  # the length to which its text encoder pads
    cfg: float = 4.0
    #: False if the stock loader would assume the real width, whatever the file has.
    detected: bool = False
    first_frame: bool = False  # it is given, and so has a timestep of its own
    sound: Callable[[int], tuple[int, ...]] | None = None  # a second latent, from the frames
    #: More `options`, from the latent's shape and the number of pictures that the user gives.
    pictures: Callable[[tuple[int, ...], int], dict] = lambda latent, count: {}
    described: bool = False  # its file has the settings in its metadata
    dense: str = "$^"  # a pattern of the layers that its quantised files leave in 16 bits
    dtypes: dict = field(default_factory=dict)  # of what is not in bf16, by a pattern of its key
    rank: int = 4  # of its LoRA


def _image(channels, factor=8):
    return lambda height, width, frames: (channels, height // factor, width // factor)


def _still(channels):
    return lambda height, width, frames: (channels, 1, height // 8, width // 8)


def _video(channels, factor=8, step=4):
    return lambda h, w, frames: (channels, (frames - 1) // step + 1, h // factor, w // factor)


def _sequence(*outer):
    return lambda height, width, frames: (*outer, height * width // 256)


def _wan(config="WAN21_T2V", width=256, inner=512, blocks=3, latent=None, options=None, **settings):
    settings = {
        "model_type": "t2v", "dim": width, "ffn_dim": inner, "num_heads": width // 128,
        "num_layers": blocks, **settings,
    }  # fmt: skip
    latent = latent or _video(16)
    return Architecture(config, settings, latent, 4096, options or {}, detected=True)


def _qwen(heads, blocks, **options):
    settings = {"image_model": "qwen_image", "num_attention_heads": heads, "num_layers": blocks}
    return Architecture("QwenImage", settings, _still(16), 3584, options, detected=heads == 24)


def _sd35(depth, two_attentions, positions):
    embedder = {"in_features": 4096, "out_features": 64 * depth}
    settings = dict(
        in_channels=16, depth=depth, input_size=None, adm_in_channels=2048, qk_norm="rms",
        context_embedder_config={"target": "torch.nn.Linear", "params": embedder},
        num_patches=positions**2, pos_embed_max_size=positions,
        x_block_self_attn_layers=list(range(two_attentions)),
    )  # fmt: skip
    pooled = {"pooled_output": (1, 2048)}
    return Architecture("SD3", settings, _image(16), 4096, pooled, detected=True)


_MASK = {"attention_mask": (1, TOKENS)}
_POOLED = {"pooled_output": (1, 768)}


def _lumina(width, blocks, text, **settings):
    settings |= dict(image_model="lumina2", in_channels=16, dim=width, n_layers=blocks)
    settings |= dict(cap_feat_dim=text, qk_norm=True)
    return Architecture("Lumina2", settings, _image(16), text, _MASK, detected=width == 3840)


def _z_image(width, blocks):
    lumina = _lumina(
        width, blocks, 2560, n_heads=width // 128, axes_dims=[32, 48, 48], rope_theta=256.0,
        ffn_dim_multiplier=8 / 3, z_image_modulation=True, time_scale=1000.0,
        pad_tokens_multiple=32,
    )  # fmt: skip
    return replace(lumina, cfg=1.0)


def _flux_like(width=256, double=2, single=2, **settings):
    return dict(
        in_channels=16, out_channels=16, vec_in_dim=768, context_in_dim=4096, hidden_size=width,
        mlp_ratio=4.0, num_heads=width // 128, depth=double, depth_single_blocks=single,
        axes_dim=[16, 56, 56], theta=10000, patch_size=2, qkv_bias=True,
    ) | settings  # fmt: skip


def _kontext(reference, *shape):
    settings = _flux_like(*shape, guidance_embed=True, txt_ids_dims=[])
    options = _POOLED | {"guidance": 4.0, "reference_latents": [(1, 16, reference, reference)]}
    return Architecture("Flux", settings, _image(16), 4096, options, cfg=1.0, detected=True)


def _flux_dev(*blocks):
    return replace(_kontext(0, 3072, *blocks), tokens=256, options=_POOLED | {"guidance": 4.0})


def _edit(side):
    return {"reference_latents": [(1, 16, 1, side, side)]}


def _references(latent, count):
    return {"reference_latents": [(1, *latent)] * count} if count else {}


def _start_picture(latent, count):
    given = {"concat_latent_image": (1, *latent), "concat_mask": (1, 4, *latent[1:])}
    return given if count else {}


def _h3_pictures(latent, count):
    """One is the first frame. More are references, and come with a voice."""
    channels, _, height, width = latent
    picture = {"latent": (1, channels, 1, height, width)}
    options = {"minimax_token_tags": {"pictures": count, "tokens": height * width // 4}}
    if count == 1:
        options["minimax_keyframes"] = [picture | {"resolved_frame_index": 0}]
    elif count:
        reference = picture | {"kind": "image", "latent_h": height, "latent_w": width}
        voice = {"kind": "audio", "ref_audio_t": 10, "audio_latent": (1, 32, 2, 10)}
        options["minimax_refs"] = [*[reference] * count, voice]
    return options


def _h3(blocks, width=5376, heads=56, inner=14336, text=5120):
    """The pruned form, which has a table in the place of its timestep embedder."""
    settings = dict(
        image_model="minimax_h3", num_layers=blocks, hidden_size=width, num_attention_heads=heads,
        ffn_hidden_size=inner, text_dim=text, adaln_curve_grid=1025, time_embed_dim=8,
    )  # fmt: skip
    return Architecture(
        "MiniMaxH3", settings,
        lambda h, w, frames: (24, (frames - 5) // 17 * 5 + 2, h // 16, w // 16), text,
        cfg=1.0, detected=True, sound=lambda frames: (32, 2, round(frames * 40 / 24)),
        pictures=_h3_pictures, dense="token_refiner",
        dtypes={"_table|inv_freq|_patch_proj|o_out": "float32", "adaln_proj": "float16"},
    )  # fmt: skip


def _ltx23(blocks, heads=32):
    settings = dict(
        image_model="ltxav", num_layers=blocks, attention_head_dim=128, num_attention_heads=heads,
        audio_num_attention_heads=heads, cross_attention_dim=128 * heads,
        audio_cross_attention_dim=64 * heads, apply_gated_attention=True,
        cross_attention_adaln=True, caption_proj_before_connector=True,
        caption_projection_first_linear=False, connector_num_layers=max(blocks // 6, 2),
        connector_num_attention_heads=heads, audio_connector_attention_head_dim=64,
        connector_apply_gated_attention=True, rope_type="split", frequencies_precision="float64",
        causal_temporal_positioning=True, use_middle_indices_grid=True,
        av_ca_timestep_scale_multiplier=1000.0,
    )  # fmt: skip
    return Architecture(
        "LTXAV", settings, _video(128, 32, 8), 192 * heads, {"unprocessed_ltxav_embeds": True},
        cfg=1.0, detected=True, first_frame=True, sound=lambda frames: (8, frames, 16),
        described=True, dense="connector|to_gate_logits",
    )  # fmt: skip


def _ltx25(blocks, heads):
    """With switches that ComfyUI 0.33.0 adds for it. Which of them its file sets is a guess."""
    ltx23 = _ltx23(blocks, heads)
    switches = {"ff_bias": False, "audio_ff_bias": False, "use_keyframes_abs_pos_embedding": True}
    return replace(ltx23, settings=ltx23.settings | switches)


def _wan22(blocks, width=5120, inner=13824):
    wan = _wan(width=width, inner=inner, blocks=blocks, in_dim=36)
    return replace(wan, tokens=512, pictures=_start_picture)


def _krea2(blocks):
    settings = {"image_model": "krea2", "layers": blocks}
    return Architecture("Krea2", settings, _still(16), 12 * 2560, cfg=1.0, detected=True)


def _qwen_edit(blocks, heads=24):
    return replace(_qwen(heads, blocks), cfg=1.0, pictures=_references)


def _flux2(*shape, **settings):
    return _flux_like(
        *shape, in_channels=128, out_channels=128, vec_in_dim=None, mlp_ratio=3.0,
        axes_dim=[32] * 4, patch_size=1, qkv_bias=False, txt_ids_dims=[3], ops_bias=False,
        global_modulation=True, mlp_silu_act=True, **settings,
    )  # fmt: skip


def _klein(blocks, width=4096, tokens=512):
    """The 9B model. A quarter of its blocks are double ones."""
    double = max(blocks // 4, min(blocks // 2, 2))
    settings = _flux2(
        width, double, blocks - double, guidance_embed=False, context_in_dim=3 * width
    )
    return Architecture(
        "Flux2", settings, _image(128, 16), 3 * width, tokens=tokens, cfg=5.0, detected=True,
        pictures=_references,
    )  # fmt: skip


#: The models that most people use: each from a number of blocks, and its real number.
POPULAR = {
    "h3": (_h3, 50),
    "ltx23": (_ltx23, 48),
    "z_image": (lambda blocks: _z_image(3840, blocks), 30),
    "wan22": (_wan22, 40),
    "krea2": (_krea2, 28),
    "qwen_edit_2509": (_qwen_edit, 60),
    "klein": (_klein, 32),
}

_COSMOS = dict(
    max_img_h=240, max_img_w=240, max_frames=128, in_channels=16, out_channels=16, patch_spatial=2,
    patch_temporal=1, model_channels=256, num_blocks=2, num_heads=2, pos_emb_cls="rope3d",
    use_adaln_lora=True,
)  # fmt: skip

FULL_SIZE = {
    "wan21": replace(_wan(width=1536, inner=8960, blocks=30), tokens=512),
    "wan14b": replace(_wan(width=5120, inner=13824, blocks=40), tokens=512),
    "qwen": _qwen(24, 60),
    "qwen_edit": _qwen(24, 60, **_edit(128)),
    "sd35_medium": replace(_sd35(24, 13, 384), tokens=154),
    "sd35_large": replace(_sd35(38, 0, 192), tokens=154),
    "z_image": _z_image(3840, 30),
    "kontext": replace(_kontext(128, 3072, 19, 38), tokens=256),
    "flux_dev": _flux_dev(19, 38),
    "short_flux_dev": _flux_dev(2, 2),
    "short_flux": _kontext(6, 3072, 2, 2),
    "short_qwen": _qwen(24, 2),
    "short_wan14b": replace(_wan(width=5120, inner=13824, blocks=2), tokens=512),
    "short_z_image": _z_image(3840, 2),
}
#: These run on another's file.
SAME_FILE = {
    "qwen_edit": "qwen",
    "kontext": "flux",
    "flux_dev": "flux",
    "short_flux_dev": "short_flux",
    "tiny_kontext": "small_flux",
}

TINY = {
    "wan21": _wan(),
    "wan21_i2v": _wan(
        "WAN21_I2V", model_type="i2v", in_dim=36, options={"clip_vision_output": (1, 257, 1280)}
    ),
    "wan21_vace": _wan("WAN21_Vace", blocks=4, model_type="vace", vace_layers=4, vace_in_dim=96),
    "wan22_high": _wan(),
    "wan22_low": _wan(),
    "wan22_5b": replace(
        _wan("WAN22_T2V", latent=_video(48, 16), in_dim=48, out_dim=48), first_frame=True
    ),
    "qwen": _qwen(2, 2),
    "qwen_edit": _qwen(2, 2, **_edit(6)),
    "qwen_edit_2511": replace(
        _qwen(2, 2, **_edit(6), **_MASK, reference_latents_method="index_timestep_zero"), tokens=12
    ),
    "sd35_medium": _sd35(4, 2, 64),
    "sd35_large": _sd35(4, 0, 64),
    "z_image": _z_image(256, 3),
    "kontext": _kontext(6, 128),
    "h3": _h3(3, 256, 3, 512, 320),
    "ltx23": _ltx23(2, 2),
    "ltx25": _ltx25(2, 2),
    "wan22": _wan22(3, 256, 512),
    "qwen_edit_2509": _qwen_edit(2, 2),
    "klein": _klein(4, 256, 0),
    "ace_step": Architecture(
        "ACEStep",
        dict(
            audio_model="ace", num_layers=2, inner_dim=256, attention_head_dim=128,
            num_attention_heads=2, mlp_ratio=2.5, ssl_encoder_depths=[1, 1],
            ssl_latent_dims=[8, 8], lyric_encoder_vocab_size=64,
        ),
        _sequence(8, 16), 768, {"conditioning_lyrics": (1, TOKENS)},
    ),
    "ace_step15": Architecture(
        "ACEStep15",
        dict(
            audio_model="ace1.5", hidden_size=256, num_dit_layers=2, num_lyric_layers=2,
            num_timbre_layers=2, num_heads=2, num_kv_heads=1, intermediate_size=256, fsq_dim=256,
            encoder_hidden_size=256, encoder_intermediate_size=256, encoder_num_heads=2,
        ),
        _sequence(64), 1024, {"conditioning_lyrics": (1, TOKENS, 1024)},
    ),
    "auraflow": Architecture(
        "AuraFlow",
        dict(dim=512, global_conddim=512, n_heads=2, n_layers=4, n_double_layers=2,
             cond_seq_dim=2048),
        _image(4), 2048,
    ),
    "cascade": Architecture(
        "Stable_Cascade_C",
        dict(stable_cascade_stage="c", c_cond=128, c_hidden=[128, 128], nhead=[2, 2],
             blocks=[[1, 1], [1, 1]]),
        _image(16), 1280, {"pooled_output": (1, 1, 1280)},
    ),
    "chroma": Architecture(
        "Chroma",
        _flux_like(
            image_model="chroma", in_channels=64, out_channels=64, in_dim=64, out_dim=256,
            hidden_dim=64, n_layers=2, txt_ids_dims=[], vec_in_dim=None,
        ),
        _image(16), 4096,
    ),
    "cogvideox": Architecture(
        "CogVideoX_T2V",
        dict(num_attention_heads=2, num_layers=2, use_rotary_positional_embeddings=True),
        _video(16), 4096, detected=True,
    ),
    "cosmos": Architecture(
        "CosmosT2V",
        _COSMOS | dict(
            image_model="cosmos", block_x_format="THWBD", affline_emb_norm=True,
            extra_per_block_abs_pos_emb=True, extra_per_block_abs_pos_emb_type="learnable",
        ),
        _video(16), 1024,
    ),
    "cosmos_predict2": Architecture(
        "CosmosT2IPredict2",
        _COSMOS | dict(
            image_model="cosmos_predict2", pos_emb_learnable=True, rope_enable_fps_modulation=False
        ),
        _still(16), 1024,
    ),
    "ernie": Architecture(
        "ErnieImage",
        dict(image_model="ernie", hidden_size=256, num_attention_heads=2, num_layers=2,
             ffn_hidden_size=512),
        _image(128, 16), 3072,
    ),
    "flux2": Architecture(
        "Flux2", _flux2(guidance_embed=True),
        _image(128, 16), 4096, {"guidance": 4.0}, cfg=1.0, detected=True,
    ),
    "hidream": Architecture(
        "HiDream",
        dict(
            image_model="hidream", patch_size=2, in_channels=16, num_layers=2, num_single_layers=2,
            num_attention_heads=2, caption_channels=[4096, 4096], axes_dims_rope=[64, 32, 32],
            llama_layers=[0, 1, 2, 3],
        ),
        _image(16), 4096, {"pooled_output": (1, 2048), "conditioning_llama3": (1, 4, TOKENS, 4096)},
    ),
    "hunyuan3d": Architecture(
        "Hunyuan3Dv2",
        dict(image_model="hunyuan3d2", hidden_size=128, num_heads=2, depth=2,
             depth_single_blocks=2),
        _sequence(64), 1536,
    ),
    "hunyuan3d21": Architecture(
        "Hunyuan3Dv2_1",
        dict(image_model="hunyuan3d2_1", hidden_size=256, num_heads=2, depth=7, num_moe_layers=2,
             num_experts=3, guidance_cond_proj_dim=None),
        _sequence(64), 1024,
    ),
    "hunyuan_dit": Architecture(
        "HunyuanDiT",
        dict(image_model="hydit", hidden_size=176, num_heads=2, depth=6),
        _image(4), 1024,
        _MASK | {"conditioning_mt5xl": (1, 256, 2048), "attention_mask_mt5xl": (1, 256)},
        tokens=77,
    ),
    "hunyuan_video": Architecture(
        "HunyuanVideo",
        _flux_like(
            patch_size=[1, 2, 2], guidance_embed=True, byt5=False, meanflow=False,
            use_cond_type_embedding=False, vision_in_dim=None, meanflow_sum=False,
        ),
        _video(16), 4096, _POOLED | _MASK | {"guidance": 4.0}, 12, cfg=1.0, detected=True,
    ),
    "kandinsky5": Architecture(
        "Kandinsky5",
        dict(image_model="kandinsky5", model_dim=128, ff_dim=256, num_visual_blocks=2),
        _video(16), 3584, _POOLED,
    ),
    "krea2": Architecture(
        "Krea2",
        dict(image_model="krea2", features=256, heads=2, kvheads=1, layers=2, txtdim=256,
             txtlayers=3, txtheads=2, txtkvheads=2),
        _still(16), 3 * 256,
    ),
    "lens": Architecture(
        "Lens",
        dict(image_model="lens", num_layers=2, num_attention_heads=2, enc_hidden_dim=128),
        _image(128, 16), 4 * 128, _MASK,
    ),
    "ltx2": Architecture(
        "LTXAV",
        dict(
            image_model="ltxav", num_attention_heads=2, audio_num_attention_heads=2, num_layers=2,
            cross_attention_dim=256, audio_cross_attention_dim=128, caption_channels=256,
            connector_num_attention_heads=2,
        ),
        _video(128, 32), 512, first_frame=True, sound=lambda frames: (8, frames, 16),
    ),
    "ltxv": Architecture(
        "LTXV",
        dict(image_model="ltxv", num_attention_heads=2, cross_attention_dim=128, num_layers=2),
        _video(128, 32), 4096, _MASK, tokens=12,
    ),
    "lumina2": _lumina(288, 3, 2304, n_heads=3, n_kv_heads=1, axes_dims=[32, 32, 32]),
    "mochi": Architecture(
        "GenmoMochi",
        dict(
            image_model="mochi_preview", depth=3, num_heads=2, hidden_size_x=256,
            hidden_size_y=128, mlp_ratio_x=48.0, learn_sigma=False, in_channels=12, qk_norm=True,
            qkv_bias=False, posenc_preserve_area=True, timestep_scale=1000.0, use_t5=True,
        ),
        _video(12), 4096, _MASK, tokens=256,
    ),
    "omnigen2": Architecture(
        "Omnigen2",
        dict(
            image_model="omnigen2", hidden_size=360, num_layers=2, num_attention_heads=3,
            num_kv_heads=1, axes_dim_rope=[40, 40, 40], text_feat_dim=2048, timestep_scale=1000.0,
        ),
        _image(16), 2048, _MASK,
    ),
    "pixart": Architecture(
        "PixArtSigma",
        dict(image_model="pixart_sigma", hidden_size=144, num_heads=2, depth=2,
             micro_condition=False, pe_interpolation=1),
        lambda height, width, _: (4, 32 + height // 8, 32 + width // 8),  # it has a least size
        4096,
    ),
    "stable_audio": Architecture(
        "StableAudio", dict(audio_model="dit1.0", embed_dim=768, num_heads=12, depth=3),
        _sequence(64), 768,
    ),
}  # fmt: skip
ARCHITECTURES = FULL_SIZE | {f"tiny_{name}": tiny for name, tiny in TINY.items()}
ARCHITECTURES |= {
    f"{name}_{blocks}_blocks": replace(with_blocks(blocks), rank=64)
    for name, (with_blocks, real) in POPULAR.items()
    for blocks in range(2, real + 1)
}
