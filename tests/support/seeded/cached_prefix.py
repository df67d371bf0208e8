"""A denoiser in the form of Qwen-Image 2.1, which only later releases of ComfyUI have.

Each block is handed its attention as a closure, and adds to its input in place. The prompt never
looks at the picture, so a run's first step caches its keys and values for the others.
"""

from contextlib import nullcontext

import comfy.model_prefetch as prefetch
import comfy.ops
import comfy_kitchen as kitchen
import torch
from comfy.ldm.modules import attention as host
from torch import nn

HEAD = 128


class Choice(nn.Module):
    """Of the attention, by a model's file."""

    function = None


def attend(q, k, v, heads, choice, options, mask=None):
    merged = (x.flatten(2) for x in (q, k, v))
    function = choice.function or host.optimized_attention
    return function(*merged, heads, mask=mask, transformer_options=options)


def by_spans(spans, options, cache=None, number=0):
    """Each span of tokens sees itself and those before it."""

    def attention(q, k, v, heads, choice=None):
        if cache is not None:
            cache.keep(number, k, v)
        parts = [
            attend(q[:, start:end], k[:, :end], v[:, :end], heads, choice, options, mask)
            for start, end, mask in spans
        ]
        return torch.cat(parts, 1)

    return attention


def after(keys, values, options):
    def attention(q, k, v, heads, choice=None):
        return attend(q, torch.cat([keys, k], 1), torch.cat([values, v], 1), heads, choice, options)

    return attention


class Cache:
    def __init__(self, prompt):
        self.prompt, self.entries = prompt.clone(), {}

    def keep(self, number, k, v):
        self.entries[number] = torch.stack([k, v], 1)


class Block(nn.Module):
    def __init__(self, width, operations, **made):
        super().__init__()
        self.heads, self.choice = width // HEAD, Choice()
        self.q, self.k, self.v, self.out = (
            operations.Linear(width, width, False, **made) for _ in range(4)
        )
        self.q_norm, self.k_norm = (operations.RMSNorm(HEAD, 1e-6, **made) for _ in range(2))
        self.up = operations.Linear(width, 6 * width, False, **made)
        self.down = operations.Linear(3 * width, width, False, **made)

    def forward(self, x, modulation, angles, attention, prefix, transformer_options):
        """The first `prefix` tokens take the first of each pair in `modulation`."""
        scale, gate, later_scale, later_gate = modulation
        y = _normed(x, scale, prefix)
        q, k, v = (layer(y).unflatten(2, (self.heads, HEAD)) for layer in (self.q, self.k, self.v))
        gains = [comfy.ops.cast_bias_weight(norm, q)[0] for norm in (self.q_norm, self.k_norm)]
        q, k = kitchen.rms_rope(q, k, angles, *gains)
        _add(x, self.out(attention(q, k, v, self.heads, choice=self.choice)), gate, prefix)
        y = self.up(_normed(x, later_scale, prefix))
        _add(x, comfy.ops.linear_input_act(self.down, y, "swiglu"), later_gate, prefix)
        return x


def _normed(x, scales, prefix):
    shift = torch.zeros_like(scales[0])
    result = kitchen.adaln(x, scales[1], shift)
    if prefix:
        result[:, :prefix] = kitchen.adaln(x[:, :prefix], scales[0], shift)
    return result


def _add(x, y, gates, prefix):
    x[:, prefix:].addcmul_(y[:, prefix:], gates[1])
    if prefix:
        x[:, :prefix].addcmul_(y[:, :prefix], gates[0])


class Model(nn.Module):
    def __init__(self, operations, width=256, depth=3, text=4096, dtype=None, device=None):
        super().__init__()
        self.dtype, made = dtype, {"dtype": dtype, "device": device}
        self.caches = []  # or None, to do without
        self.words, self.pixels = (operations.Linear(n, width, **made) for n in (text, 16))
        self.time = operations.Linear(8, 4 * width, **made)
        self.blocks = nn.ModuleList(Block(width, operations, **made) for _ in range(depth))
        self.last = operations.Linear(width, 16, **made)

    def forward(self, x, time, context, transformer_options, **_):
        options, prefix = transformer_options, context.shape[1]
        tokens = torch.cat([self.words(context), self.pixels(x.flatten(2).mT)], 1)
        angles, modulation = _angles(tokens.shape[1], x.device), self._modulation(time)
        causal = torch.ones(prefix - 2, prefix - 2, dtype=torch.bool, device=x.device).tril()
        spans = [(0, prefix - 2, causal), (prefix - 2, prefix, None)]
        cache = self._cache_for(context)
        prompt, picture = tokens[:, :prefix], tokens[:, prefix:]

        queue = prefetch.make_prefetch_queue(list(self.blocks), x.device, options)
        for number, block in enumerate(self.blocks):
            prefetch.prefetch_queue_pop(queue, x.device, block)
            options["block_index"] = number
            if cache is None:
                whole = by_spans([*spans, (prefix, tokens.shape[1], None)], options, None, number)
                tokens = block(tokens, modulation, angles, whole, prefix, options)
                picture = tokens[:, prefix:]
                continue
            if number not in cache.entries:
                with getattr(prefetch, "pause_malloc_graph", nullcontext)():
                    filling = by_spans(spans, options, cache, number)
                    prompt = block(prompt, modulation, angles[:, :prefix], filling, prefix, options)
            reading = after(*cache.entries[number].unbind(1), options)
            picture = block(picture, modulation, angles[:, prefix:], reading, 0, options)
        prefetch.prefetch_queue_pop(queue, x.device, None)
        return self.last(picture).mT.reshape(x.shape)

    def _modulation(self, time):
        """The prompt's is that of time 0."""
        times = torch.cat([time.new_zeros(1), time])[:, None, None]
        waves = (times * torch.arange(1, 9, device=time.device)).cos().to(self.dtype)
        return tuple((part[:1], part[1:]) for part in self.time(waves).tanh().chunk(4, -1))

    def _cache_for(self, context):
        if self.caches is None:
            return None
        known = (it for it in self.caches if torch.equal(it.prompt, context))
        if (cache := next(known, None)) is None:
            self.caches.append(cache := Cache(context))
        return cache


def _angles(count, device):
    turns = torch.outer(torch.arange(count), 0.9 ** torch.arange(HEAD // 2)).to(device)
    matrices = torch.stack([turns.cos(), -turns.sin(), turns.sin(), turns.cos()], -1)
    return matrices.view(1, count, 1, HEAD // 2, 2, 2)


def weights(dtype, **settings):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Model(nn, dtype=dtype, **settings).state_dict()
