"""Each of diffusers' transformers and UNets, tiny and with seeded weights, and a call for it.

Most classes name their sizes and their inputs alike. `CASES` has what is special to each.
"""

import importlib
import inspect
import pkgutil
from functools import cache

import diffusers
import torch
from diffusers.models import transformers, unets
from torch import arange, ones, randn, tensor, zeros

from support.seeded.pipelines import seeded

WIDTH, HEAD, CHANNELS, WORDS, TOKENS = 32, 16, 4, 6, 16


def _all(value, names):
    return dict.fromkeys(names.split(), value)


_SMALL = {
    **_all(2, """
        num_attention_heads num_heads n_heads n_kv_heads num_key_value_heads num_kv_heads
        num_cross_attention_heads num_key_value_attention_heads text_num_attention_heads
        text_num_key_value_heads audio_num_attention_heads nheads dit_heads block_num_heads
        num_layers num_single_layers num_hidden_layers n_layers depth num_mmdit_layers nlayers
        num_single_dit_layers mmdit_layers num_visual_blocks num_text_blocks num_text_layers
        num_refiner_layers dit_depth motion_num_attention_heads approximator_layers
    """),
    **_all(HEAD, """
        attention_head_dim head_dim cross_attention_head_dim audio_attention_head_dim d_kv
        linear_head_dim
    """),
    **_all(WIDTH, """
        hidden_size dim model_dim embed_dim dit_dim d_model token_dim embedding_dim
        intermediate_size ffn_dim ff_dim ffn_hidden_size ff_inner_dim d_ff text_intermediate_size
        joint_attention_dim caption_projection_dim cross_attention_dim caption_channels text_dim
        text_embed_dim text_embed_2_dim text_in_dim in_text_dim in_text_dim2 cap_feat_dim
        context_in_dim pooled_projection_dim time_embed_dim time_dim time_embed_hidden_dim
        text_hidden_dim llm_features_dim adaln_dim dit_text_dim image_embed_dim text_encoder_dim
        audio_cross_attention_dim cond_token_dim global_cond_dim condition_dim multiple_of
        approximator_hidden_dim adaln_lora_dim vocab_size
    """),
    **_all(CHANNELS, """
        in_channels out_channels in_visual_dim out_visual_dim io_channels audio_in_channels
        audio_out_channels cond_in_channels
    """),
    **_all((4, 6, 6), "axes_dims_rope rope_axes_dim axes_dims rope_dim"),
    **_all((4, 6, 6), "rope_dim_list axes_dim_rope"),
    **_all(8, "sample_size sample_width sample_height"),
    "rope_max_seq_len": 32,
}  # fmt: skip
IMAGE, VIDEO, SEQUENCE, SOUND = (1, 4, 8, 8), (1, 4, 2, 8, 8), (1, TOKENS, 4), (1, 4, TOKENS)
FRAMES, CLIP = (1, 2, 4, 8, 8), (1, 2, 8, 8, 4)  # with the channels second, and last
_ALWAYS = ("encoder_hidden_states", "timestep", "img_ids", "txt_ids", "pooled_projections")


def _ids(count, axes=3):
    return (arange(count * axes).view(count, axes) % 5).float()


def _usual_inputs():
    return {
        **_all(tensor([0.5]), "timestep t timestep_r r_timestep timesteps timestep_ratio"),
        **_all(randn(1, WORDS, WIDTH), "encoder_hidden_states text_bth"),
        **_all(ones(1, WORDS, dtype=torch.bool), "encoder_attention_mask encoder_mask"),
        **_all(tensor([[64.0, 64.0]]), "original_size target_size crop_coords"),
        "pooled_projections": randn(1, WIDTH),
        "img_ids": _ids(TOKENS),
        "txt_ids": _ids(WORDS),
    }


def _unet(down, up, **rest):
    kinds = {"down_block_types": (down,) * 2, "up_block_types": (up,) * 2}
    return kinds | {"block_out_channels": (WIDTH, WIDTH), "layers_per_block": 1} | rest


def _packed(audio):
    count = WORDS + TOKENS + 3 * audio
    own = {"video_indices" if audio else "image_indices": arange(WORDS, WORDS + TOKENS)}
    sound = dict(audio_hidden_states=randn(1, 3, 4), audio_indices=arange(count - 3, count))
    return own | (sound if audio else {"pdd_step_index": 0}) | dict(
        timestep_indices=zeros(count).long(), position_ids=_ids(count), text_indices=arange(WORDS),
        token_tags=tensor([1] * WORDS + [0] * TOKENS + [2] * 3 * audio),
    )  # fmt: skip


def _grid(*sizes):
    return tuple(map(arange, sizes))


def _filled_cache():
    """As Qwen-Image 2.1's pipeline has it after the first step."""
    cache = transformers.transformer_qwenimage21.QwenImage21KVCache(2)
    for layer in cache.layer_caches:
        layer.store(*randn(2, 1, WORDS, 2, HEAD))
    return cache


def cases():
    """By class: the shape of its first input, its other settings, and its other inputs."""
    text, guided, labels = randn(1, WORDS, WIDTH), {"guidance": ones(1)}, tensor([1])
    four_axes = dict(axes_dims_rope=(4,) * 4), dict(img_ids=_ids(TOKENS, 4), txt_ids=_ids(WORDS, 4))
    single = dict(norm_type="ada_norm_single", patch_size=2)
    cog = dict(sample_frames=5, max_text_seq_length=WORDS)
    ltx2 = dict(audio_pos_embed_max_pos=4)
    return {
        "AceStepTransformer1DModel": (
            SEQUENCE, dict(in_channels=12, audio_acoustic_hidden_dim=4),
            dict(context_latents=randn(1, TOKENS, 8)),
        ),
        "AllegroTransformer3DModel": (VIDEO, dict(sample_frames=2), {}),
        "AnyFlowFARTransformer3DModel": (
            FRAMES, dict(chunk_partition=(1, 1)),
            dict(chunk_partition=[1, 1], timestep=ones(1, 2), r_timestep=zeros(1, 2)),
        ),
        "AnyFlowTransformer3DModel": (
            FRAMES, {}, dict(timestep=ones(1, 2), r_timestep=zeros(1, 2)),
        ),
        "AuraFlowTransformer2DModel": (IMAGE, dict(pos_embed_max_size=64), {}),
        "BriaFibo2Transformer2DModel": (
            IMAGE,
            dict(n_layers=4, injection_layer_ids=(1, 3), min_num_gist_tokens=4,
                 max_num_gist_tokens=8, gist_step=4),
            dict(encoder_hidden_states=randn(1, 3, WORDS, WIDTH)),
        ),
        "BriaFiboTransformer2DModel": (SEQUENCE, {}, dict(text_encoder_layers=[text] * 4)),
        "BriaTransformer2DModel": (SEQUENCE, {}, {}),
        "ChromaTransformer2DModel": (SEQUENCE, {}, {}),
        "ChronoEditTransformer3DModel": (VIDEO, {}, {}),
        "CogVideoXTransformer3DModel": (FRAMES, cog, {}),
        "CogView3PlusTransformer2DModel": (IMAGE, {}, {}),
        "CogView4Transformer2DModel": (IMAGE, dict(rope_axes_dim=(256, 256)), {}),
        "ConsisIDTransformer3DModel": (FRAMES, cog, {}),
        "Cosmos3OmniTransformer": (
            None,
            dict(latent_channel=4, patch_latent_dim=16, rope_axes_dim=(4, 2, 2), dtype="float32"),
            dict(input_ids=arange(WORDS), text_indexes=arange(WORDS),
                 position_ids=_ids(WORDS + TOKENS).T, und_len=WORDS, sequence_length=WORDS + TOKENS,
                 vision_tokens=[randn(1, 4, 1, 8, 8)], vision_token_shapes=[(1, 4, 4)],
                 vision_timesteps=ones(TOKENS), vision_noisy_frame_indexes=[arange(1)],
                 vision_sequence_indexes=arange(WORDS, WORDS + TOKENS),
                 vision_mse_loss_indexes=arange(WORDS, WORDS + TOKENS)),
        ),
        "CosmosTransformer3DModel": (
            VIDEO, dict(max_size=(4, 16, 16)), dict(padding_mask=zeros(1, 1, 8, 8)),
        ),
        "DiTTransformer2DModel": (IMAGE, {}, dict(class_labels=labels)),
        "DreamLiteTransformer2DModel": (
            (1, WIDTH, 4, 4), dict(in_channels=WIDTH, out_channels=None), {},
        ),
        "DreamLiteUNetModel": (
            IMAGE,
            dict(block_out_channels=(WIDTH,) * 3, layers_per_block=1, attention_head_dim=2,
            num_attention_heads=None, num_kv_heads=1), {},
        ),
        "EasyAnimateTransformer3DModel": (VIDEO, dict(patch_size=2), {}),
        "ErnieImageTransformer2DModel": (IMAGE, {}, dict(text_lens=tensor([WORDS]))),
        "Flux2Transformer2DModel": (SEQUENCE, four_axes[0], four_axes[1] | guided),
        "Flux3Transformer2DModel": (SEQUENCE, *four_axes),
        "FluxTransformer2DModel": (SEQUENCE, {}, {}),
        "GlmImageTransformer2DModel": (
            IMAGE, {},
            dict(prior_token_id=arange(TOKENS)[None], prior_token_drop=zeros(1, TOKENS).bool(),
                 kv_caches=lambda: transformers.transformer_glm_image.GlmImageKVCache(2)),
        ),
        "HeliosTransformer3DModel": (
            VIDEO, {},
            dict(indices_hidden_states=arange(2)[None],
                 indices_latents_history_short=arange(2)[None],
                 indices_latents_history_mid=arange(2)[None],
                 indices_latents_history_long=arange(4)[None], latents_history_short=randn(VIDEO),
                 latents_history_mid=randn(VIDEO), latents_history_long=randn(1, 4, 4, 8, 8)),
        ),
        "HiDreamImageTransformer2DModel": (
            IMAGE,
            dict(patch_size=2, caption_channels=[WIDTH] * 2, text_emb_dim=WIDTH,
                 llama_layers=[0, 1, 2, 3], max_resolution=(8, 8)),
            dict(timesteps=ones(1), encoder_hidden_states_t5=text,
                 encoder_hidden_states_llama3=randn(4, 1, WORDS, WIDTH), pooled_embeds=text[:, 0],
                 img_ids=None),
        ),
        "HunyuanDiT2DModel": (
            IMAGE,
            dict(patch_size=2, num_layers=6, cross_attention_dim_t5=WIDTH, text_len=WORDS,
                 text_len_t5=WORDS, use_style_cond_and_image_meta_size=False),
            dict(encoder_hidden_states_t5=text,
                 **_all(ones(1, WORDS), "text_embedding_mask text_embedding_mask_t5")),
        ),
        "HunyuanImageTransformer2DModel": (
            IMAGE, dict(rope_axes_dim=(8, 8), text_embed_2_dim=None), {},
        ),
        "HunyuanVideo15Transformer3DModel": (
            VIDEO, {},
            dict(encoder_hidden_states_2=text, encoder_attention_mask_2=ones(1, WORDS),
                 image_embeds=text),
        ),
        "HunyuanVideoFramepackTransformer3DModel": (
            VIDEO, dict(has_image_proj=True, image_proj_dim=WIDTH, has_clean_x_embedder=True),
            guided | dict(image_embeds=text, indices_latents=arange(2), latents_clean=randn(VIDEO),
                 indices_latents_clean=arange(2), latents_history_2x=randn(VIDEO),
                 indices_latents_history_2x=arange(2), latents_history_4x=randn(1, 4, 4, 8, 8),
                 indices_latents_history_4x=arange(4)),
        ),
        "HunyuanVideoTransformer3DModel": (VIDEO, {}, guided),
        "I2VGenXLUNet": (
            VIDEO, _unet("CrossAttnDownBlock3D", "CrossAttnUpBlock3D", num_attention_heads=None),
            dict(fps=ones(1), image_latents=randn(VIDEO), image_embeddings=text[:, 0]),
        ),
        "Ideogram4Transformer2DModel": (
            SEQUENCE, dict(mrope_section=(4, 2, 2)),
            dict(encoder_hidden_states=randn(1, TOKENS, WIDTH),
                 position_ids=_ids(TOKENS)[None].long(), segment_ids=ones(1, TOKENS).long(),
                 indicator=tensor([[3] * WORDS + [2] * (TOKENS - WORDS)])),
        ),
        "JoyImageEditPlusTransformer3DModel": (
            (1, TOKENS, 4, 1, 2, 2), {}, dict(shape_list=[[(1, 4, 4)]]),
        ),
        "JoyImageEditTransformer3DModel": (VIDEO, {}, {}),
        "Kandinsky3UNet": (
            IMAGE,
            dict(time_embedding_dim=WIDTH, groups=2, layers_per_block=2,
                 block_out_channels=(WIDTH, 2 * WIDTH), encoder_hid_dim=WIDTH),
            dict(encoder_attention_mask=ones(1, WORDS)),
        ),
        "Kandinsky5Transformer3DModel": (
            CLIP, {}, dict(visual_rope_pos=_grid(2, 4, 4), text_rope_pos=arange(WORDS)),
        ),
        "Kandinsky6SRTransformer3DModel": ((1, 2, 8, 8, 9), dict(tile_sizes=((128, 128),)), {}),
        "Kandinsky6Transformer3DModel": (
            CLIP, dict(visual_cond=False), dict(audio_hidden_states=randn(1, 5, 20)),
        ),
        "KandinskyS2VTransformer3DModel": (
            CLIP, dict(in_audio_dim=WIDTH, audio_inject_layers=(0, 1)),
            dict(audio_hidden_states=text, reference_hidden_states=randn(1, 1, 8, 8, 4),
                 memory_hidden_states=[randn(1, n, 8, 8, 4) for n in (4, 2, 1)],
                 visual_rope_pos=_grid(2, 4, 4), reference_rope_pos=_grid(1, 4, 4),
                 memory_rope_pos=[_grid(1, n, n) for n in (1, 2, 4)], text_rope_pos=arange(WORDS),
                 audio_rope_pos=arange(WORDS) // 3),
        ),
        "Krea2Transformer2DModel": (
            SEQUENCE, {},
            dict(encoder_hidden_states=randn(1, WORDS, 2, WIDTH),
                 position_ids=_ids(WORDS + TOKENS)),
        ),
        "LTX2VideoTransformer3DModel": (
            SEQUENCE, ltx2,
            dict(audio_hidden_states=randn(1, 5, 4), audio_encoder_hidden_states=text, num_frames=1,
                 height=4, width=4, audio_num_frames=5),
        ),
        "LTXVideoTransformer3DModel": (SEQUENCE, {}, dict(num_frames=1, height=4, width=4)),
        "LatteTransformer3DModel": (VIDEO, single | dict(video_length=2), {}),
        "LongCatAudioDiTTransformer": (SEQUENCE, dict(latent_dim=4), {}),
        "LongCatImageTransformer2DModel": (SEQUENCE, {}, {}),
        "Lumina2Transformer2DModel": (IMAGE, {}, {}),
        "LuminaNextDiT2DModel": (
            IMAGE, {},
            dict(image_rotary_emb=torch.polar(ones(8, 8, 8), randn(8, 8, 8)),
                 cross_attention_kwargs={}),
        ),
        "MiniMaxH3ImageTransformer2DModel": (
            (1, TOKENS, 16), dict(rope_freq_dim=2), _packed(audio=False),
        ),
        "MiniMaxH3Transformer3DModel": (
            (1, TOKENS, 16), dict(rope_freq_dim=2), _packed(audio=True),
        ),
        "MiniMaxMusic3RVQDepthDecoder": ((1, WORDS, WIDTH), {}, {}),
        "MiniMaxMusic3Transformer1DModel": (
            SOUND, dict(rotary_dim=8), dict(encoder_hidden_states=randn(1, TOKENS, WIDTH)),
        ),
        "MochiTransformer3DModel": (VIDEO, dict(num_layers=3), {}),
        "MotifVideoTransformer3DModel": (VIDEO, dict(image_embed_dim=None), {}),
        "NucleusMoEImageTransformer2DModel": (
            SEQUENCE,
            dict(num_layers=6, mlp_ratio=8.0, num_experts=4, moe_intermediate_dim=WIDTH,
            capacity_factors=2.0), dict(img_shapes=[(1, 4, 4)]),
        ),
        "OmniGenTransformer2DModel": (
            IMAGE,
            dict(pad_token_id=0, pos_embed_max_size=8,
                 rope_scaling={"long_factor": [1] * 8, "short_factor": [1] * 8}),
            dict(input_ids=arange(WORDS)[None], input_img_latents=[], input_image_sizes={},
                 attention_mask=ones(1, 23, 23), position_ids=arange(23)[None]),
        ),
        "OvisImageTransformer2DModel": (SEQUENCE, {}, {}),
        "PAN2Transformer3DModel": (VIDEO, {}, {}),
        "PRXTransformer2DModel": (IMAGE, dict(axes_dim=[8, 8]), {}),
        "PixArtTransformer2DModel": (IMAGE, {}, {}),
        "PriorTransformer": (
            (1, WIDTH), dict(num_embeddings=WORDS),
            dict(proj_embedding=text[:, 0], attention_mask=ones(1, WORDS)),
        ),
        "QwenImage21Transformer2DModel": (
            SEQUENCE, {},
            dict(img_shapes=[[(1, 4, 4)]], img_mask=tensor([[False] * WORDS + [True] * 4]),
                 kv_cache=_filled_cache(), kv_cache_mode="cached"),
        ),
        "QwenImageTransformer2DModel": (
            SEQUENCE, dict(out_channels=1), dict(img_shapes=[[(1, 4, 4)]]),
        ),
        "RFD4ProteinaTransformer": (
            (1, WORDS, 3), dict(dim_cond=WIDTH, pair_repr_dim=WIDTH, tri_mult_c=WIDTH,
                 feats_seq=("xt_bb_ca", "xt_local_latents"), feats_cond_seq=("time_emb_bb_ca",),
                 feats_pair_repr=("xt_bb_ca_pair_dists",)),
            dict(local_latents=text, bb_ca_time=ones(1), local_latents_time=ones(1),
                 padding_mask=ones(1, WORDS).bool(), token_type=zeros(1, WORDS).long(),
                 atom37_mask=ones(1, WORDS, 37).bool(),
                 conditioning=dict(is_in_context_conditioning=zeros(1, WORDS),
                                   supports_local_latent=ones(1, WORDS))),
        ),
        "SD3Transformer2DModel": (IMAGE, dict(num_layers=3), {}),
        "SanaTransformer2DModel": (IMAGE, {}, {}),
        "SanaVideoTransformer3DModel": (VIDEO, {}, {}),
        "SanaWMLTX2RefinerTransformer3DModel": (
            SEQUENCE, ltx2,
            dict(timestep=ones(1, TOKENS), video_rotary_emb=tuple(randn(2, 1, TOKENS, WIDTH))),
        ),
        "SanaWMTransformer3DModel": (
            VIDEO, dict(num_layers=4, softmax_every_n=2, chunk_plucker_post_attn_blocks=4),
            dict(timestep=ones(1, 1, 2), encoder_hidden_states=text[:, None],
                 encoder_attention_mask=ones(1, WORDS)),
        ),
        "SkyReelsV2Transformer3DModel": (VIDEO, {}, {}),
        "StableAudio3DiTModel": (
            SOUND, dict(embed_dim=128, num_memory_tokens=2), dict(global_hidden_states=text[:, 0]),
        ),
        "StableAudioDiTModel": (
            SOUND, dict(global_states_input_dim=WIDTH, cross_attention_input_dim=WIDTH),
            dict(global_hidden_states=text[:, :1], rotary_embedding=tuple(randn(2, TOKENS + 1, 8))),
        ),
        "StableCascadeUNet": (
            IMAGE,
            dict(conditioning_dim=WIDTH, block_out_channels=(WIDTH,) * 2,
                 num_attention_heads=(2, 2), down_num_layers_per_block=(1, 1),
                 up_num_layers_per_block=(1, 1), clip_text_pooled_in_channels=WIDTH),
            dict(clip_text_pooled=text[:, :1]),
        ),
        "T5FilmDecoder": (
            None, dict(input_dims=4),
            dict(encodings_and_masks=[(text, ones(1, WORDS))], decoder_input_tokens=randn(SEQUENCE),
                 decoder_noise_time=ones(1)),
        ),
        "Transformer2DModel": (
            (1, WIDTH, 4, 4), dict(in_channels=WIDTH, out_channels=None, caption_channels=None), {},
        ),
        "TransformerTemporalModel": (
            (2, WIDTH, 4, 4), dict(in_channels=WIDTH, cross_attention_dim=None),
            dict(num_frames=2, encoder_hidden_states=None),
        ),
        "UNet1DModel": ((1, 4, 64), dict(extra_in_channels=64), {}),
        "UNet2DConditionModel": (
            IMAGE,
            _unet("CrossAttnDownBlock2D", "CrossAttnUpBlock2D", attention_head_dim=2,
            num_attention_heads=None), {},
        ),
        "UNet2DModel": (IMAGE, _unet("AttnDownBlock2D", "AttnUpBlock2D"), {}),
        "UNet3DConditionModel": (
            VIDEO, _unet("CrossAttnDownBlock3D", "CrossAttnUpBlock3D", num_attention_heads=None),
            {},
        ),
        "UNetMotionModel": (
            VIDEO, _unet("CrossAttnDownBlockMotion", "CrossAttnUpBlockMotion"),
            dict(encoder_hidden_states=randn(2, WORDS, WIDTH)),
        ),
        "UNetSpatioTemporalConditionModel": (
            FRAMES, _unet("CrossAttnDownBlockSpatioTemporal", "CrossAttnUpBlockSpatioTemporal"),
            dict(added_time_ids=ones(1, 3), encoder_hidden_states=text[:, :1]),
        ),
        "UVit2DModel": (
            None,
            dict(in_channels=WIDTH, block_out_channels=WIDTH, cond_embed_dim=WIDTH,
                 encoder_hidden_size=WIDTH, codebook_size=WIDTH, num_res_blocks=1),
            dict(input_ids=arange(TOKENS).view(1, 4, 4), pooled_text_emb=text[:, 0],
                 micro_conds=ones(1, 5)),
        ),
        "WanAnimate2Transformer3DModel": (
            None, dict(in_dim=8, out_dim=4, text_len=WORDS, use_img_emb=False),
            dict(hidden_states=[randn(4, 2, 8, 8)], condition_latents=[randn(4, 2, 8, 8)],
                 encoder_hidden_states=[text[0]], kv_cache_mode="extract", seq_len=32,
                 offset_grid_sizes=tensor([[2, 4, 4]]),
                 kv_cache=lambda: transformers.transformer_wan_animate_2.WanAnimate2KVCache(2)),
        ),
        "WanAnimateTransformer3DModel": (
            (1, 12, 2, 8, 8),
            dict(in_channels=12, latent_channels=4, image_dim=None,
                 motion_encoder_channel_sizes={"4": 8, "8": 8}, motion_encoder_size=8,
                 motion_style_dim=8, motion_dim=4, motion_encoder_dim=8, face_encoder_hidden_dim=8,
                 face_encoder_num_heads=2, inject_face_latents_blocks=1),
            dict(pose_hidden_states=randn(1, 4, 1, 8, 8), face_pixel_values=randn(1, 3, 1, 8, 8)),
        ),
        "WanTransformer3DModel": (VIDEO, {}, {}),
        "WanVACETransformer3DModel": (
            VIDEO, dict(num_layers=3, vace_layers=[0, 1, 2], vace_in_channels=4),
            dict(control_hidden_states=randn(VIDEO)),
        ),
        "ZImageTransformer2DModel": (None, {}, dict(x=[randn(4, 1, 8, 8)], cap_feats=[text[0]])),
    }  # fmt: skip


@cache
def classes():
    """By name, all models in diffusers' folders of transformers and UNets that can be called."""
    found = {}
    for package in (transformers, unets):
        for info in pkgutil.iter_modules(package.__path__):
            module = importlib.import_module(f"{package.__name__}.{info.name}")
            for name, kind in vars(module).items():
                is_model = isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)
                if is_model and kind.__module__ == module.__name__:
                    found[name] = kind
    del found["MotionAdapter"]  # it only holds weights for UNetMotionModel
    return dict(sorted(found.items()))


def build(name, **changes):
    """The model, and a function that gives the arguments of a call. Both are the same each time."""
    kind = classes()[name]
    torch.manual_seed(0)
    shape, settings, inputs = cases()[name]
    known = inspect.signature(kind.__init__).parameters
    model = seeded(kind(**{n: v for n, v in (_SMALL | settings | changes).items() if n in known}))
    _, *asked = inspect.signature(kind.forward).parameters.values()
    needed = {it.name for it in asked if it.default is it.empty or it.name in _ALWAYS}
    given = {n: value for n, value in _usual_inputs().items() if n in needed} | inputs
    given |= {} if shape is None else {asked[0].name: randn(shape)}
    return model, lambda: {n: value() if callable(value) else value for n, value in given.items()}
