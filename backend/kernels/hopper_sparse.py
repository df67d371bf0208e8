"""`sparse.attend_blocks` on an H100 or H200, in Gluon.

The matrix units multiply one block's values while the other units work out the next one's softmax.
Triton itself would do these in turn.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .gluon_names import barrier, load_tile


@gluon.jit
def _row(step: gl.tensor, route: gl.tuple, BLOCK: gl.constexpr, GROUPS: gl.constexpr) -> gl.tensor:
    """Of a step's keys. The last block comes first, then the chosen ones, then the means."""
    chosen, is_sparse, first_block, last, blocks, _ = route
    number = gl.load(chosen + step - 1, is_sparse & (step > 0) & (step < blocks), other=0)
    number = gl.where(step == 0, last, gl.where(is_sparse, number, step - 1))
    of_means = first_block * GROUPS + (step - blocks) * BLOCK
    return gl.where(step < blocks, (first_block + number) * BLOCK, of_means)


@gluon.jit
def _fetch(
    step: gl.tensor, row: gl.tensor, route: gl.tuple, sources: gl.tuple, buffers: gl.tuple
) -> None:
    _, keys, values, arrivals = buffers
    slot, blocks, steps = step % keys.shape[0], route[4], route[5]
    arrival = arrivals.index(slot)
    mbarrier.expect(arrival, 2 * sources[0].block_type.nbytes, step < steps)
    if step < blocks:
        load_tile(sources[0], [row, 0], arrival, keys.index(slot))
        load_tile(sources[1], [row, 0], arrival, values.index(slot))
    elif step < steps:
        load_tile(sources[2], [row, 0], arrival, keys.index(slot))
        load_tile(sources[3], [row, 0], arrival, values.index(slot))


@gluon.jit
def _await(step: gl.tensor, route: gl.tuple, buffers: gl.tuple) -> None:
    STAGES: gl.constexpr = buffers[1].shape[0]
    mbarrier.wait(buffers[3].index(step % STAGES), step // STAGES % 2, step < route[5])


@gluon.jit
def _begin_products(step: gl.tensor, buffers: gl.tuple, LAYOUT: gl.constexpr) -> gl.tensor:
    asked, keys = buffers[0], buffers[1]
    STAGES: gl.constexpr = keys.shape[0]
    BLOCK: gl.constexpr = keys.shape[1]
    unused = gl.zeros((BLOCK, BLOCK), gl.float32, LAYOUT)
    right = keys.index(step % STAGES).permute((1, 0))
    return hopper.warpgroup_mma(asked, right, unused, use_acc=False, is_async=True)


@gluon.jit
def _advance(
    step: gl.tensor, state: gl.tuple, scale: gl.tensor, weights: gl.tensor, route: gl.tuple,
    sources: gl.tuple, buffers: gl.tuple, GROUPS: gl.constexpr, LAYOUT: gl.constexpr,
) -> tuple[gl.tensor, ...]:  # fmt: skip
    """Takes this step's keys, and the values of the one before."""
    shares, most, total, result = state
    STAGES: gl.constexpr = buffers[1].shape[0]
    BLOCK: gl.constexpr = shares.shape[1]
    row = _row(step - 1 + STAGES, route, BLOCK, GROUPS)
    products = _begin_products(step, buffers, LAYOUT)
    values = buffers[2].index((step - 1) % STAGES)
    running = hopper.warpgroup_mma(shares, values, result, is_async=True)
    products = hopper.warpgroup_mma_wait(1, [products])
    if weights is not None:
        products, scale = products * scale + weights[None, :], 1.0
    new_most = gl.maximum(most, gl.max(products, 1) * scale)
    new_shares, kept = gl.exp2(products * scale - new_most[:, None]), gl.exp2(most - new_most)
    total = total * kept + gl.sum(new_shares, 1)
    new_shares = gl.convert_layout(new_shares.to(shares.dtype), shares.type.layout)
    # The assembler would move the next wait above the softmax, but not across this one's loop.
    _await(step + 1, route, buffers)
    result, _, shares, total = hopper.warpgroup_mma_wait(0, [running, shares, new_shares, total])
    barrier()  # every warp has read the step before, whose place is now free
    _fetch(step - 1 + STAGES, row, route, sources, buffers)
    result *= gl.convert_layout(kept, gl.SliceLayout(1, result.type.layout))[:, None]
    return shares, new_most, total, result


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
    WARPS: gl.constexpr = [gl.num_warps(), 1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], WARPS, [16, BLOCK, 16])
    RESULT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], WARPS, [16, ALL_WIDTH, 16])
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], WARPS, [1, 0])
    queries = gl.allocate_shared_memory(k.dtype, [BLOCK, ALL_WIDTH], k.layout)
    keys = gl.allocate_shared_memory(k.dtype, [STAGES, BLOCK, ALL_WIDTH], k.layout)
    values = gl.allocate_shared_memory(k.dtype, [STAGES, BLOCK, ALL_WIDTH], k.layout)
    arrivals = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(arrivals.index(stage), count=1)
    sources, buffers = (k, v, k_means, v_means), (queries, keys, values, arrivals)

    head, block, last = gl.program_id(1).to(gl.int64), gl.program_id(0), gl.num_programs(0) - 1
    program, is_sparse = head * (last + 1) + block, block >= dense
    blocks = gl.where(is_sparse, count, last) + 1
    steps = blocks + gl.where(is_sparse, gl.cdiv(last * GROUPS, BLOCK), 0)
    first_block = gl.program_id(1) // sharing * (last + 1)
    route = chosen + program * count, is_sparse, first_block, last, blocks, steps
    for stage in gl.static_range(STAGES):
        step = gl.to_tensor(stage)
        _fetch(step, _row(step, route, BLOCK, GROUPS), route, sources, buffers)

    place = block * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(1, ROWS))
    token = gl.load(order + head * tokens + place, place < tokens, other=0)[:, None]
    channel = gl.arange(0, ALL_WIDTH, gl.SliceLayout(0, ROWS))[None, :]
    inside = (place < tokens)[:, None] & (channel < WIDTH)
    queries.store(gl.load(q + head * head_pitch + token * pitch + channel, inside, other=0.0))
    hopper.fence_async_shared()
    barrier()

    key = gl.arange(0, BLOCK, gl.SliceLayout(0, SCORES))
    _await(gl.to_tensor(0), route, buffers)
    scores = hopper.warpgroup_mma_wait(0, [_begin_products(gl.to_tensor(0), buffers, SCORES)])
    scores = gl.where((last * BLOCK + key < tokens)[None, :], scores * scale, -float("inf"))
    most = gl.max(scores, 1)
    shares = gl.exp2(scores - most[:, None])
    narrow = gl.convert_layout(shares.to(k.dtype), gl.DotOperandLayout(0, RESULT, 2))
    state = narrow, most, gl.sum(shares, 1), gl.zeros((BLOCK, ALL_WIDTH), gl.float32, RESULT)
    _await(gl.to_tensor(1), route, buffers)
    for step in range(1, blocks):
        state = _advance(step, state, scale, None, route, sources, buffers, GROUPS, SCORES)
    for step in range(blocks, steps):
        owner = ((step - blocks) * BLOCK + key) // GROUPS
        weights = gl.load(left_out + program * last + owner, owner < last, other=-float("inf"))
        state = _advance(step, state, scale, weights, route, sources, buffers, GROUPS, SCORES)
    result = hopper.warpgroup_mma(state[0], values.index((steps - 1) % STAGES), state[3])
    result /= gl.convert_layout(state[2], gl.SliceLayout(1, RESULT))[:, None]

    place = block * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(1, ROWS))
    token = gl.load(order + head * tokens + place, place < tokens, other=0)[:, None]
    out += head * WIDTH + token * out_pitch + channel
    gl.store(out, gl.convert_layout(result.to(k.dtype), ROWS), inside)
