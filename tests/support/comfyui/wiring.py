"""Draws small graphs in the page, presses Speed up, and reads the models' ways from a prompt.

A drawing such as `Checkpoint>Lora>Sampler1 Lora>Sampler2` names nodes and the wires between them.
"""

import json
import re

from warmstart.batch.graph.node_types import is_link

TYPES = {
    "Checkpoint": "CheckpointLoaderSimple", "Unet": "UNETLoader", "Vae": "VAELoader",
    "Net": "ControlNetLoader", "OneDiff": "OneDiffCheckpointLoaderSimple",
    "Lora": "LoraLoaderModelOnly", "Switch": "ComfySwitchNode", "Reroute": "Reroute",
    "Torch": "TorchCompileModel", "Sampler": "KSampler", "Scheduler": "BasicScheduler",
    "Guider": "BasicGuider", "Custom": "SamplerCustomAdvanced", "Decode": "VAEDecode",
    "Apply": "ControlNetApplyAdvanced", "Compile": "WarmstartCompileModel",
    "Cache": "WarmstartLoadCompiledCache", "FastVae": "WarmstartVaeSpeedup",
    "FastNet": "WarmstartCompileControlNet", "Approximate": "WarmstartApproximateModel",
    "Set": "SetNode", "Get": "GetNode", "Context": "Context (rgthree)",
    "TorchKJ": "TorchCompileModelAdvanced",
}  # fmt: skip
_NAMES = {kind: name for name, kind in TYPES.items()}

# `edit` sees each node under its name. `fold` makes a subgraph, and `twin` uses one again.
_DRAW = """([types, wires, edit]) => {
    const graph = app.rootGraph, nodes = {}
    const add = (type, place) => {
        const node = LiteGraph.createNode(type)
        node.pos = [place * 400, place % 2 * 400]
        graph.add(node)
        return node
    }
    const wire = (from, to) => {
        const takes = type => to.inputs.findIndex(it => !it.widget
            && it.link == null && LiteGraph.isValidConnection(type, it.type))
        const slot = from.outputs.findIndex(it => takes(it.type) >= 0)
        if (!from.connect(slot, to, takes(from.outputs[slot].type))) throw Error('no wire')
    }
    const tools = {
        wire,
        bypass: (...all) => all.forEach(node => node.mode = 4),
        mute: (...all) => all.forEach(node => node.mode = 2),
        fold: (...all) => graph.convertToSubgraph(new Set(all)).node,
        twin: node => add(node.type, graph.nodes.length),
        set: (node, name, value) => node.widgets.find(it => it.name === name).value = value,
    }
    app.canvas.emitBeforeChange()
    try {
        Object.entries(types).forEach(([name, type], place) => {
            (nodes[name] = add(type, place)).title = name
        })
        for (const [from, to] of wires) wire(nodes[from], nodes[to])
        const names = {...nodes, ...tools}
        Function(...Object.keys(names), edit)(...Object.values(names))
    } finally {
        app.canvas.emitAfterChange()
    }
}"""
# The toast is caught, since showing and closing it takes longer than all the rest.
_CALL = """async text => {
    const [module, name, given] = JSON.parse(text)
    const {toast} = app.extensionManager, {add} = toast, said = []
    toast.add = message => said.push(message.detail)
    try {
        const result = await (await import(`/extensions/warmstart/${module}.js`))[name](...given)
        return JSON.stringify(result ?? said.join(' '))
    } finally { toast.add = add }
}"""
_UNDO = "() => app.extensionManager.workflow.activeWorkflow.changeTracker.undo()"


def draw(ui, drawing, edit=""):
    chains = [chain.split(">") for chain in drawing.split()]
    types = {name: TYPES[re.sub(r"\d$", "", name)] for chain in chains for name in chain}
    wires = [chain[n : n + 2] for chain in chains for n in range(len(chain) - 1)]
    ui.page.evaluate(_DRAW, [types, wires, edit])


def call(ui, module, name, *arguments):
    """Calls a function of web/. Returns its result, or else what it told the user."""
    return json.loads(ui.page.evaluate(_CALL, json.dumps([module, name, arguments])))


def press(ui):
    return call(ui, "speed_up", "speedUp")


def undo(ui):
    ui.page.evaluate(_UNDO)


def ways(prompt):
    """Each way from a loader to a last node, written as in a drawing."""

    def sources(node):
        return [value[0] for value in prompt[node]["inputs"].values() if is_link(value)]

    def ways_to(node):
        name, title = _NAMES[prompt[node]["class_type"]], prompt[node]["_meta"]["title"]
        name = title if re.fullmatch(rf"{name}\d", title) else name
        return [f"{way}>{name}" for source in sources(node) for way in ways_to(source)] or [name]

    ends = prompt.keys() - {source for node in prompt for source in sources(node)}
    return sorted(way for node in ends for way in ways_to(node))


def check(ui, drawing, edit, expected, said, every_run=None):
    """The button gives the `expected` ways as one Undo step, and its message has `said`.

    The setting gives the same ones, or those in `every_run`.
    """
    draw(ui, drawing, edit)
    before = ui.prompt()
    ui.set("Warmstart.SpeedUpEveryRun", True)
    sent = call(ui, "every_run", "asRun", before)
    ui.set("Warmstart.SpeedUpEveryRun", False)
    assert ways(sent) == sorted((every_run or expected).split()), ways(sent)
    assert said in (message := press(ui)), message
    after = ui.prompt()
    assert ways(after) == sorted(expected.split()), ways(after)
    if after != before:
        assert "Undo" not in press(ui)
        undo(ui)
        assert ui.prompt() == before
