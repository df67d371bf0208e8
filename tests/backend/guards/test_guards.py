"""Each test makes the one change that its guard exists for, and expects eager's result."""

import functools
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support import toys
from support.toys import Session, Stack, tokens
from warmstart.regions import builder
from warmstart.torchutil import compare


def assert_compiled(step, *args, compiles=0):
    """Runs a step, and expects eager's result from compiled code."""
    expected = step.model(*(a.clone() if torch.is_tensor(a) else a for a in args))
    assert_close(step(*args), expected)
    assert (step.counted["compiled_calls"], step.counted["eager_calls"]) == (2, 0), step.report
    assert step.counted["compiles"] == compiles


def assert_eager(step, reason, *args, blocks=2):
    assert_close(step(*args), step.model(*args))
    assert step.counted["eager_calls"] == blocks
    assert step.counted["compiles"] == 0
    assert [reason in text for text in step.report.uncompiled] == [True], step.report


def test_new_sizes_and_new_weights_compile_nothing(warm_engine):
    for seed, sizes in enumerate([(2, 6), (3, 3), (7, 301)]):
        with Session(warm_engine, Stack(seed=seed)) as step:
            assert_compiled(step, tokens(*sizes))
    assert warm_engine.snapshot()["counters"]["traces"] == 0


def test_weight_written_in_place_takes_effect(warm_engine):
    with Session(warm_engine, Stack()) as step:
        assert_compiled(step, tokens())
        step.model.blocks[0].up.weight.mul_(3)
        assert_compiled(step, tokens())


@pytest.mark.parametrize("how", ["parameter", "data"])
def test_replaced_weight_takes_effect(warm_engine, how):
    with Session(warm_engine, Stack()) as step:
        assert_compiled(step, tokens())
        layer = step.model.blocks[0].up
        if how == "data":
            layer.weight.data = layer.weight * 3
        else:
            layer.weight = nn.Parameter(layer.weight * 3, requires_grad=False)
        assert_compiled(step, tokens())


def test_order_in_which_weights_were_registered_does_not_matter(warm_engine):
    model = Stack()
    weight = model.blocks[0].up.weight
    del model.blocks[0].up.weight
    model.blocks[0].up.weight = weight
    with Session(warm_engine, model) as step:
        assert_compiled(step, tokens())


def test_hosts_bookkeeping_may_come_and_go_within_a_step(warm_engine):
    host = toys.ToyHost(torch.device("cpu"))
    host.layers.is_bookkeeping = lambda name: name == "prefetched"
    model = Stack()
    model.blocks[1].register_forward_pre_hook(lambda block, _: setattr(block.up, "prefetched", []))
    model.blocks[1].register_forward_hook(lambda block, *_: delattr(block.up, "prefetched"))
    with Session(warm_engine, model, host=host) as step:
        assert_compiled(step, tokens())


def test_blocks_that_know_their_number_share_one_compile(engine):
    model = Stack(depth=4)
    for number, block in enumerate(model.blocks):
        block.layer_id = number
    with Session(engine, model) as step:
        assert_close(step(tokens()), model(tokens()))
    assert (step.counted["compiles"], step.counted["compiled_calls"]) == (1, 4)


def test_blocks_that_use_their_number_run_eagerly(engine):
    model = Stack(depth=3)
    for number, block in enumerate(model.blocks):
        block.strength = number
    with Session(engine, model) as step:
        assert_eager(step, "reads Block.strength", tokens(), blocks=3)


class AsksIfFirst(toys.Block):
    def forward(self, x):
        return super().forward(x, 3.0 if self.number == 0 else 1.0)


@pytest.mark.parametrize(("numbers", "compiled"), [((1, 2, 3), 3), ((0, 1, 2), 0)])
def test_blocks_may_compare_their_number_with_0_only_if_all_agree(engine, numbers, compiled):
    model = Stack(AsksIfFirst, depth=3)
    for number, block in zip(numbers, model.blocks, strict=True):
        block.number = number
    with Session(engine, model) as step:
        assert_close(step(tokens()), model(tokens()))
        assert (step.counted["compiled_calls"], step.counted["traces"]) == (compiled, 1)
        model.blocks[1].number = 0
        assert_close(step(tokens()), model(tokens()))


class Processor:
    def __init__(self, counts=False):
        self.activation, self.gain, self.counts = nn.LeakyReLU(), 2.0, counts

    def __call__(self, x):
        if self.counts:
            self.gain += 1
        return self.activation(x) * self.gain


class Processed(toys.Block):
    def __init__(self, counts=False):
        super().__init__()
        self.processor = Processor(counts)

    def forward(self, x):
        return self.processor(super().forward(x))


@pytest.fixture
def own_host():
    host = toys.ToyHost(torch.device("cpu"))
    host.code.packages |= {__name__.partition(".")[0]}
    return host


def test_processor_object_compiles_and_each_change_to_it_is_noticed(engine, own_host, monkeypatch):
    with Session(engine, Stack(Processed), host=own_host) as step:
        assert_compiled(step, tokens(), compiles=1)
        monkeypatch.setattr(builder, "MAX_VARIANTS", 0)  # a new variant would only cost time
        first = step.model.blocks[0].processor
        for owner, name in ((first, "gain"), (first.activation, "negative_slope")):
            with monkeypatch.context() as change:
                change.setattr(owner, name, 0.5)
                assert_eager(step, "variants", tokens(), blocks=1)
        first.activation.register_forward_hook(lambda module, inputs, out: -out)
        assert_eager(step, "forward hook", tokens(), blocks=1)


def test_processor_that_keeps_state_runs_eagerly_and_once_a_call(engine, own_host):
    plain, ours = (Stack(functools.partial(Processed, counts=True)) for _ in range(2))
    with Session(engine, ours, host=own_host) as step:
        for _ in range(2):
            assert torch.equal(step(tokens()), plain(tokens()))
    assert step.report.uncompiled == {"it keeps state between calls": 2}


def test_size_of_one_is_a_variant_compiled_once(warm_engine):
    with Session(warm_engine, Stack()) as step:
        assert_compiled(step, tokens(1, 6), compiles=1)
        assert_compiled(step, tokens(4, 6))
        assert_compiled(step, tokens(1, 9))


class SplitsHeads(toys.Block):
    def forward(self, x, gains):
        heads = self.up(x).reshape(x.shape[0], x.shape[1], gains.shape[0], -1)
        return self.down((heads * gains[:, None]).flatten(2))


def test_count_of_heads_that_comes_with_an_input_is_fixed_and_the_other_sizes_are_not(engine):
    with Session(engine, Stack(SplitsHeads)) as step:
        assert_compiled(step, tokens(), torch.arange(2.0), compiles=1)
        assert_compiled(step, tokens(3, 9), torch.arange(2.0))
        assert_compiled(step, tokens(), torch.arange(4.0), compiles=1)


def test_branch_on_a_size_is_guarded(engine):
    with Session(engine, Stack(toys.Branching)) as step:
        assert_compiled(step, tokens(2, 6), compiles=1)
        assert_compiled(step, tokens(2, 9), compiles=1)
        assert_compiled(step, tokens(2, 8))
        assert_compiled(step, tokens(2, 40))


def test_equal_height_and_width_stay_separate_symbols(engine):
    with Session(engine, Stack(toys.Mixing)) as step:
        assert_compiled(step, tokens(2, 4, 4), compiles=1)
        assert_compiled(step, tokens(2, 3, 9))


def test_integer_argument_is_a_symbol_too(engine):
    with Session(engine, Stack(toys.Slicing)) as step:
        assert_compiled(step, tokens(2, 12), 4, compiles=1)
        assert_compiled(step, tokens(2, 20), 7)


def test_weight_dtype_is_in_the_signature(engine):
    with Session(engine, Stack(toys.Casting)) as step:
        assert_compiled(step, tokens(), compiles=1)
        step.model.half()
        assert_compiled(step, tokens(), compiles=1)


def test_strides_are_in_the_signature(warm_engine):
    with Session(warm_engine, Stack()) as step:
        assert_compiled(step, tokens())
        assert_compiled(step, tokens(2, 12)[:, ::2])
        assert_compiled(step, tokens(1, 6).expand(3, -1, -1))
        assert_compiled(step, tokens().mT.contiguous().mT)  # as a patch embedding leaves them
        assert_compiled(step, tokens(6, 2).transpose(0, 1), compiles=1)


def test_python_scalar_is_in_the_signature(engine):
    with Session(engine, Stack()) as step:
        assert_compiled(step, tokens(), 0.5, compiles=1)
        assert_compiled(step, tokens(), 0.25, compiles=1)
        assert_compiled(step, tokens(), 0.5)


def test_sliding_value_stops_compiling(warm_engine, monkeypatch):
    monkeypatch.setattr(builder, "MAX_VARIANTS", 1)
    with Session(warm_engine, Stack()) as step:
        assert_compiled(step, tokens(), 0.5, compiles=1)
        assert_eager(step, "keeps changing", tokens(), 0.6)


def test_attribute_changed_in_place_is_noticed(warm_engine):
    with Session(warm_engine, Stack()) as step:
        assert_compiled(step, tokens())
        step.model.blocks[1].strength = 3.0
        assert_compiled(step, tokens(), compiles=1)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(toys, "GAIN", 2.0), (toys.SETTINGS, "offset", 1.0), (toys, "activation", torch.tanh)],
)
def test_changed_global_is_noticed(warm_engine, monkeypatch, owner, name, value):
    with Session(warm_engine, Stack()) as step:
        assert_compiled(step, tokens())
        monkeypatch.setattr(owner, name, value)
        assert_compiled(step, tokens(), compiles=1)
        assert name in warm_engine.snapshot()["compiles"][0]["cause"]
        monkeypatch.undo()
        assert_compiled(step, tokens())


def test_precision_flag_is_in_the_key(warm_engine):
    with Session(warm_engine, Stack()) as step:
        assert_compiled(step, tokens())
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        try:
            assert_compiled(step, tokens(), compiles=1)
        finally:
            torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert "fp16 accumulation False" in warm_engine.snapshot()["compiles"][0]["cause"]


def test_hook_added_later_runs_and_costs_only_its_layer(quick_engine):
    with Session(quick_engine, Stack()) as step:
        assert_compiled(step, tokens(), compiles=1)
        with step.model.blocks[0].up.register_forward_hook(lambda module, args, out: -out):
            assert_compiled(step, tokens(), compiles=1)
        assert_compiled(step, tokens())


def test_hook_on_the_block_itself_runs_around_compiled_code(warm_engine):
    with Session(warm_engine, Stack()) as step:
        step.model.blocks[0].register_forward_hook(lambda module, args, out: -out)
        assert_compiled(step, tokens())


def test_hook_added_inside_a_step_runs(warm_engine):
    model = Stack()

    def add_hook(*_):
        handles.append(model.blocks[1].up.register_forward_hook(lambda module, args, out: -out))

    handles = []
    with Session(warm_engine, model) as step:
        assert_compiled(step, tokens())
        with model.blocks[0].register_forward_hook(add_hook):
            result = step(tokens())
    assert_close(result, model(tokens()))
    assert step.counted["eager_calls"] == 1


def test_hook_on_all_modules_runs(warm_engine):
    hook = nn.modules.module.register_module_forward_hook(lambda module, args, out: out * 1.5)
    with hook, Session(warm_engine, Stack()) as step:
        assert_close(step(tokens()), step.model.forward(tokens()))
    assert step.counted["compiled_calls"] == 0


@pytest.mark.parametrize("target", ["blocks.0", "blocks.0.up"])
def test_replaced_forward_runs(quick_engine, target):
    with Session(quick_engine, Stack()) as step:
        assert_compiled(step, tokens(), compiles=1)
        module = step.model.get_submodule(target)
        original = module.forward
        module.forward = lambda x: -original(x)
        if target == "blocks.0":
            assert_eager(step, "replaced forward", tokens(), blocks=1)
        else:
            assert_compiled(step, tokens(), compiles=1)
        module.forward = original  # how patches are usually undone
        assert_compiled(step, tokens())


def test_method_replaced_on_a_class_runs(warm_engine, monkeypatch):
    with Session(warm_engine, Stack()) as step:
        assert_compiled(step, tokens())
        original = nn.Linear.forward
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: -original(self, x))
        assert_eager(step, "replaced Linear.forward", tokens())


def test_foreign_function_is_never_traced(warm_engine, monkeypatch):
    seen = []
    with Session(warm_engine, Stack()) as step:
        monkeypatch.setattr(toys, "activation", lambda x: seen.append(type(x)) or x.sin())
        assert_eager(step, "other code was patched in", tokens())
        assert seen == [torch.Tensor] * 4  # two blocks, with and without us
        monkeypatch.undo()
        assert_compiled(step, tokens())


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (toys.Capturing, "reads support.toys:TABLE"),
        (toys.Literal, "neither an input nor one of its weights"),
        (toys.ValueBranch, "depends on the values in a tensor"),
        (toys.ReadsObject, "reads ReadsObject.knob"),
        (toys.Straying, "part of it runs on meta"),
        (toys.Wasteful, "it draws random numbers"),
    ],
)
def test_unsafe_trace_is_refused(engine, block, reason):
    with Session(engine, Stack(block)) as step:
        assert_eager(step, reason, tokens())
        assert_eager(step, reason, tokens())
    assert engine.snapshot()["counters"]["traces"] == 1
    assert len(engine.snapshot()["messages"]) == 1


@dataclass
class Note:
    last: object = None


class Noting(toys.Block):
    def forward(self, x, note):
        note.last = super().forward(x)
        return note.last


def test_block_that_writes_to_an_object_that_it_is_given_runs_eagerly(engine):
    with Session(engine, Stack(Noting)) as step:
        assert step(tokens(), note := Note()) is note.last
    assert ["an object that it is given" in text for text in step.report.uncompiled] == [True]


def test_object_argument_is_not_baked_in(engine):
    with Session(engine, Stack(toys.ReadsArgument)) as step:
        assert_eager(step, "an argument of type Knob", tokens(), toys.Knob(2.0))
        assert_eager(step, "an argument of type Knob", tokens(), toys.Knob(3.0))


@pytest.mark.parametrize("block", [toys.Remembering, toys.Averaging, toys.Noisy])
def test_trace_leaves_state_and_random_numbers_alone(engine, block):
    results = []
    for run in (Stack(block), Session(engine, Stack(block))):
        torch.manual_seed(0)
        results.append([run(tokens()), run(tokens()), torch.rand(1)])
    assert_close(results[1], results[0], rtol=0, atol=0)
    assert engine.snapshot()["counters"]["compiles"] == 0


def test_trace_leaves_globals_and_arguments_alone(engine, monkeypatch):
    monkeypatch.setattr(toys, "CALLS", 0)
    monkeypatch.setattr(toys, "SEEN", [])
    notes = []
    Session(engine, Stack(toys.Counting))(tokens())
    Session(engine, Stack(toys.Collecting))(tokens())
    Session(engine, Stack(toys.Reporting))(tokens(), notes)
    assert (toys.CALLS, notes) == (2, ["ran", "ran"])
    assert [type(x) for x in toys.SEEN] == [torch.Tensor] * 2


def test_trace_leaves_no_fake_tensor_in_a_memo(engine, monkeypatch):
    monkeypatch.setattr(toys, "ramp", functools.cache(toys.ramp))
    with Session(engine, Stack(toys.Ramping)) as step:
        assert_close(step(tokens()), step.model(tokens()))
    assert step.counted["traces"] == 1
    assert type(toys.ramp()) is torch.Tensor


def test_writes_to_inputs_happen_once_and_reach_the_caller(engine):
    model, other = Stack(toys.InPlace), tokens(seed=1)
    with Session(engine, model) as step:
        for select in (lambda x: x, lambda x: x[:, ::2]):
            ours, theirs = tokens(2, 12), tokens(2, 12)
            addend = select(tokens(2, 12, seed=1))
            assert_close(step(select(ours), addend), model(select(theirs), addend))
            assert_close(ours, theirs)
            assert step.counted["compiled_calls"] == 2
        ours, theirs = other.clone(), other.clone()
        assert_close(step(ours, ours[:]), model(theirs, theirs[:]))
        assert "shares memory" in next(iter(step.report.uncompiled))


def test_wrong_first_result_is_dropped_and_reported(engine):
    with Session(engine, Stack(toys.TwoFaced)) as step:
        assert_close(step(tokens()), step.model(tokens()))
    assert (step.counted["compiles"], step.counted["compiled_calls"]) == (1, 0)
    assert "differed from the uncompiled one" in engine.snapshot()["messages"][0]
    assert not list(engine.store.root.rglob("*.bin"))


def test_infinities_in_an_input_do_not_keep_the_check_open():
    mask = torch.tensor([0.0, -torch.inf])
    assert compare.compare((tokens(), mask), (tokens(), mask.clone()))
    assert not compare.compare(tokens(), tokens() * torch.inf)
    with pytest.raises(compare.Mismatch):
        compare.compare(tokens() * torch.nan, tokens())


def test_gradients_and_autocast_run_eagerly(warm_engine):
    model = Stack().requires_grad_()
    with Session(warm_engine, model) as step:
        assert step.run.step(model.forward, (tokens(),), {}).requires_grad
        with torch.autocast("cpu"):
            assert torch.equal(step(tokens()), model(tokens()))
    assert warm_engine.snapshot()["counters"]["compiled_calls"] == 0


def test_model_is_left_as_it_was(warm_engine):
    model = Stack()
    before = [dict(vars(module)) for module in model.modules()]
    with Session(warm_engine, model) as step:
        assert_compiled(step, tokens())
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            step(torch.zeros(2, 6, 5))
    assert [vars(module) for module in model.modules()] == before
