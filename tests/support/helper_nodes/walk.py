"""Nodes for the random walk: what happens to a job by accident, and a simulated GPU."""

from contextlib import ExitStack

import comfy.model_management

from . import _before_each_step, node

_simulations = ExitStack()  # they last as long as the server
_cards = []


@node("MODEL", model="MODEL", kind="STRING", step="INT")
def Disturb(model, kind, step):
    """From one step on, the job is cancelled, or its weights are evicted once or for good."""

    def disturb(inner_model, number, _):
        if number == step and kind == "cancel":
            comfy.model_management.interrupt_current_processing()
        elif number == step:
            for weights in getattr(inner_model, "dynamic_vbars", {}).values():
                weights.free_memory(2**40)
                weights.prioritize()
                if kind == "stream":
                    weights.set_watermark(weights.offset // 3)

    return _before_each_step(model, disturb)


@node("*")
def SimulateGpu():
    """It must run before any model is loaded."""
    from support.simulated.graphs import simulated_graphs
    from support.simulated.vram import simulated_vram

    _simulations.enter_context(simulated_graphs())
    _cards.append(_simulations.enter_context(simulated_vram()))


@node("*")
def RequireNoPins():
    """A page that stays pinned after a job could never make way for anything."""
    assert [card.pinned_pages for card in _cards] == [0]
