"""What the real frontend exports of a saved workflow, and how our conversion differs from it."""

import json

from warmstart.batch.graph import conversion, widgets, wildcards
from warmstart.batch.graph.node_types import all_inputs, is_link

# With this `Math.random`, each wildcard gives its first choice.
_EXPORT = """async text => {
    const tab = app.extensionManager.workflow.activeWorkflow
    const quiet = {skipAssetScans: true, silentAssetErrors: true, deferWarnings: true}
    await app.loadGraphData(JSON.parse(text), true, false, tab, quiet)
    const random = Math.random
    Math.random = () => 0
    try { return JSON.stringify((await app.graphToPrompt()).output) }
    finally { Math.random = random }
}"""


def export(frontend, saved):
    return json.loads(frontend.page.evaluate(_EXPORT, json.dumps(saved)))


def ours(saved, types):
    converted = conversion.convert(saved, types)
    for (node, name), source in converted.sources.items():
        if source.has_wildcards:
            first = wildcards.as_in_browser(source.value, lambda options: options[0])
            converted.nodes[node]["inputs"][name] = first
    return converted.nodes


def essence(nodes, types):
    """Each node with all that feeds it, but no ids: the frontend renumbers those that repeat."""
    known = {}

    def describe(node):
        if node not in known:
            kind, values = nodes[node]["class_type"], nodes[node]["inputs"]
            declared, inputs = all_inputs(types[kind], values), {}
            viewers = [it.name for it in declared.values() if it.kind in widgets.VIEWERS]
            for name, value in values.items():
                if name == "filename_prefix":  # the browser puts dates in, and a batch replaces it
                    continue
                if is_link(value):
                    inputs[name] = f"output {value[1]} of {hash(describe(value[0]))}"
                elif name not in viewers and (name in declared or kind == widgets.CUSTOM_COMBO):
                    inputs[name] = json.loads(json.dumps(value), parse_int=float)
            known[node] = json.dumps([kind, inputs], sort_keys=True)
        return known[node]

    return sorted(map(describe, nodes))
