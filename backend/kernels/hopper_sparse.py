"""`sparse.attend_blocks` on an H100 or H200, in Gluon.

One warp only fetches. Two groups of warps take half of a block's queries each, and each group works
out a step's softmax while the matrix units multiply the values of the step before.
So a stage of shared memory holds one step's keys and the previous one's values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .gluon_names import barrier, load_tile


@gluon.jit
def _fetch(sources: gl.tuple, ring: gl.tuple, route: gl.tuple, GROUPS: gl.constexpr) -> None:
    """The last block comes first, then the chosen ones, then the means."""
    k, v, k_means, v_means = sources
    keys, values, filled, emptied = ring
    chosen, is_sparse, first_block, last, blocks, steps = route
    STAGES: gl.constexpr = keys.shape[0]
    BLOCK: gl.constexpr = keys.shape[1]
    previous = (first_block + last) * BLOCK
    for stage in range(steps + 1):
        step, slot = gl.minimum(stage, steps - 1), stage % STAGES
        number = gl.load(chosen + step - 1, is_sparse & (step > 0) & (step < blocks), other=0)
        number = gl.where(step == 0, last, gl.where(is_sparse, number, step - 1))
        of_means = first_block * GROUPS + (step - blocks) * BLOCK
        row = gl.where(step < blocks, (first_block + number) * BLOCK, of_means)
        mbarrier.wait(emptied.index(slot), (stage // STAGES + 1) % 2, stage >= STAGES)
        mbarrier.expect(filled.index(slot), 2 * k.block_type.nbytes)
        if step < blocks:
            load_tile(k, [row, 0], filled.index(slot), keys.index(slot))
        else:
            load_tile(k_means, [row, 0], filled.index(slot), keys.index(slot))
        if stage <= blocks:
            load_tile(v, [previous, 0], filled.index(slot), values.index(slot))
        else:
            load_tile(v_means, [previous, 0], filled.index(slot), values.index(slot))
        previous = row


@gluon.jit
def _await(stage: gl.tensor, ring: gl.tuple) -> None:
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[2].index(stage % STAGES), stage // STAGES % 2)


@gluon.jit
def _release(slot: gl.tensor, ring: gl.tuple) -> None:
    barrier()  # one thread reports for all four warps
    mbarrier.arrive(ring[3].index(slot))


@gluon.jit
def _begin_products(asked: gl.tensor, keys: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    QUERIES: gl.constexpr = asked.shape[0]
    KEYS: gl.constexpr = keys.shape[0]
    unused = gl.zeros((QUERIES, KEYS), gl.float32, LAYOUT)
    return hopper.warpgroup_mma(asked, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _advance(
    step: gl.tensor, state: gl.tuple, asked: gl.tensor, scale: gl.tensor, weights: gl.tensor,
    ring: gl.tuple, LAYOUT: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    shares, most, total, result = state
    slot = step % ring[0].shape[0]
    products = _begin_products(asked, ring[0].index(slot), LAYOUT)
    running = hopper.warpgroup_mma(shares, ring[1].index(slot), result, is_async=True)
    products = hopper.warpgroup_mma_wait(1, [products])
    if weights is not None:
        products, scale = products * scale + weights[None, :], 1.0
    new_most = gl.maximum(most, gl.max(products, 1) * scale)
    new_shares, kept = gl.exp2(products * scale - new_most[:, None]), gl.exp2(most - new_most)
    total = total * kept + gl.sum(new_shares, 1)
    new_shares = gl.convert_layout(new_shares.to(shares.dtype), shares.type.layout)
    # The assembler would move the next wait above the softmax, but not across this one's loop.
    _await(step + 1, ring)
    result, _, shares, total = hopper.warpgroup_mma_wait(0, [running, shares, new_shares, total])
    _release(slot, ring)
    result *= gl.convert_layout(kept, gl.SliceLayout(1, result.type.layout))[:, None]
    return shares, new_most, total, result


@gluon.jit
def _attend(
    asked: gl.tensor, start: gl.tensor, given: gl.tuple, ring: gl.tuple, route: gl.tuple,
    WIDTH: gl.constexpr, GROUPS: gl.constexpr,
) -> None:  # fmt: skip
    """For the queries from `start` on, which pass through the buffer `asked` on both ways."""
    q, order, left_out, out, pitch, out_pitch, tokens, scale = given
    last, blocks, steps = route[3], route[4], route[5]
    QUERIES: gl.constexpr = asked.shape[0]
    ALL_WIDTH: gl.constexpr = asked.shape[1]
    BLOCK: gl.constexpr = ring[0].shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    RESULT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ALL_WIDTH, 16])
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    place = start + gl.arange(0, QUERIES, gl.SliceLayout(1, ROWS))
    token = gl.load(order + place, place < tokens, other=0)[:, None]
    channel = gl.arange(0, ALL_WIDTH, gl.SliceLayout(0, ROWS))[None, :]
    inside = (place < tokens)[:, None] & (channel < WIDTH)
    # What is known of these numbers does not reach a group of warps.
    source = gl.multiple_of(q + token * pitch + channel, [16, 16])
    asked.store(gl.load(source, inside, other=0.0))
    hopper.fence_async_shared()
    barrier()

    first, key = gl.to_tensor(0), gl.arange(0, BLOCK, gl.SliceLayout(0, SCORES))
    _await(first, ring)
    scores = hopper.warpgroup_mma_wait(0, [_begin_products(asked, ring[0].index(first), SCORES)])
    _release(first, ring)
    scores = gl.where((last * BLOCK + key < tokens)[None, :], scores * scale, -float("inf"))
    most = gl.max(scores, 1)
    shares = gl.exp2(scores - most[:, None])
    narrow = gl.convert_layout(shares.to(asked.dtype), gl.DotOperandLayout(0, RESULT, 2))
    state = narrow, most, gl.sum(shares, 1), gl.zeros((QUERIES, ALL_WIDTH), gl.float32, RESULT)
    _await(first + 1, ring)
    for step in range(1, blocks):
        state = _advance(step, state, asked, scale, None, ring, SCORES)
    for step in range(blocks, steps):
        owner = ((step - blocks) * BLOCK + key) // GROUPS
        weights = gl.load(left_out + owner, owner < last, other=-float("inf"))
        state = _advance(step, state, asked, scale, weights, ring, SCORES)
    token = gl.load(order + place, place < tokens, other=0)[:, None]
    result = hopper.warpgroup_mma(state[0], ring[1].index(steps % ring[1].shape[0]), state[3])
    result *= gl.convert_layout(1 / state[2], gl.SliceLayout(1, RESULT))[:, None]
    asked.store(result.to(asked.dtype))
    barrier()
    gl.store(gl.multiple_of(out + token * out_pitch + channel, [16, 16]), asked.load(ROWS), inside)


@gluon.jit(do_not_specialize=["tokens", "count", "dense", "sharing", "scale"])
def attend_blocks(
    q: gl.tensor,
    order: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    k_means: gl.tensor,
    v_means: gl.tensor,
    chosen: gl.tensor,
    left_out: gl.tensor,
    out: gl.tensor,
    head_pitch: gl.tensor,
    pitch: gl.tensor,
    out_pitch: gl.tensor,
    tokens: gl.tensor,
    count: gl.tensor,
    dense: gl.tensor,
    sharing: gl.tensor,
    scale: gl.tensor,
    WIDTH: gl.constexpr,
    ALL_WIDTH: gl.constexpr,
    BLOCK: gl.constexpr,
    GROUP: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = BLOCK // GROUP
    HALF: gl.constexpr = BLOCK // 2
    upper = gl.allocate_shared_memory(k.dtype, [HALF, ALL_WIDTH], k.layout)
    lower = gl.allocate_shared_memory(k.dtype, [HALF, ALL_WIDTH], k.layout)
    keys = gl.allocate_shared_memory(k.dtype, [STAGES, BLOCK, ALL_WIDTH], k.layout)
    values = gl.allocate_shared_memory(k.dtype, [STAGES, BLOCK, ALL_WIDTH], k.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=2)
    hopper.fence_async_shared()

    head, block, last = gl.program_id(1).to(gl.int64), gl.program_id(0), gl.num_programs(0) - 1
    program, is_sparse = head * (last + 1) + block, block >= dense
    blocks = gl.where(is_sparse, count, last) + 1
    steps = blocks + gl.where(is_sparse, gl.cdiv(last * GROUPS, BLOCK), 0)
    first_block = gl.program_id(1) // sharing * (last + 1)
    route = chosen + program * count, is_sparse, first_block, last, blocks, steps
    q, order, left_out = q + head * head_pitch, order + head * tokens, left_out + program * last
    given = q, order, left_out, out + head * WIDTH, pitch, out_pitch, tokens, scale
    ring = keys, values, filled, emptied
    gl.warp_specialize(
        [
            (_attend, (upper, block * BLOCK, given, ring, route, WIDTH, GROUPS)),
            (_attend, (lower, block * BLOCK + HALF, given, ring, route, WIDTH, GROUPS)),
            (_fetch, ((k, v, k_means, v_means), ring, route, GROUPS)),
        ],
        [4, 1],  # warps, beside the first four
        [232, 40],  # registers
    )
