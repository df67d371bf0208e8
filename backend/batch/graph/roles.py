"""Follows a workflow's wires to the inputs that are its prompt, its seed and its size."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from .node_types import Address, NodeTypes, Prompt, all_inputs, is_link, needed

Group = frozenset[Address]  # these get one value together

_NO_TEXT = {
    "MODEL", "CLIP", "VAE", "IMAGE", "MASK", "LATENT", "AUDIO", "VIDEO", "INT", "FLOAT", "BOOLEAN",
    "CONTROL_NET", "CLIP_VISION_OUTPUT",
}  # fmt: skip
_DEAD_ENDS = ("ConditioningZeroOut", "CustomCombo")
_SAMPLER_INPUTS = {"positive": ("positive", "conditioning", "cond1"), "negative": ("negative",)}
_OWN_PROMPTS = {
    "positive": ("prompt", "prompt_text", "text_prompt", "positive_prompt"),
    "negative": ("negative_prompt",),
}
# Inputs for text that only steers what is done with other text.
_STEERING = re.compile(r"system|delimiter|regex|pattern|^(find|key)$")
_NOT_PROSE = re.compile(r"system|instruction|template|lyric|trigger")
_OTHER_SIDE = {"positive": re.compile(r"neg"), "negative": re.compile(r"pos(itive|_|$)|^prompt$")}


def _narrowed(found: list[Address], *tests: Callable[[Address], bool]) -> list[Address]:
    """A test that none passes does not count."""
    for test in tests:
        found = list(filter(test, found)) or found
    return found


class Roles:
    def __init__(
        self, nodes: Prompt, types: NodeTypes, labels: Mapping[Address, Iterable[str]]
    ) -> None:
        """`labels` are the names under which subgraph nodes show an input."""
        self._nodes = {node: nodes[node] for node in needed(nodes, types)}
        self._labels = labels
        self._types = {node: types[spec["class_type"]] for node, spec in self._nodes.items()}
        self._declared = {
            node: all_inputs(self._types[node], spec["inputs"])
            for node, spec in self._nodes.items()
        }
        self._off = {(node, side) for node in self._nodes if (side := self._side_that_is_off(node))}
        self._chosen = set(needed(self._nodes, types, self._off))
        #: All text that reaches that side of a sampler.
        self.texts = {side: self._upstream(self._starts(side), side) for side in _SAMPLER_INPUTS}
        self.texts["negative"] = [
            a for a in self.texts["negative"] if a not in self.texts["positive"]
        ]

    def prompts(self, side: str) -> list[Group]:
        """More than one if the workflow has several, and none is plainly the user's."""
        tests = self._is_chosen, self._is_prose, self._is_no_frame, self._is_offered
        is_called = partial(self._is_called, side=side)
        found: list[Address] = []
        for start in self._starts(side):
            texts = [it for it in self._upstream([start], side) if it in self.texts[side]]
            found += _narrowed(texts, *tests, is_called, self._mentions_prompt)
        same: dict[Any, set[Address]] = defaultdict(set)
        for address in found:  # an encoder may take the prompt once for each of its models
            is_encoder = "CONDITIONING" in self._makes(address[0])
            first = next(it for it in found if it[0] == address[0]) if is_encoder else address
            same[self._value(first) or (first if side == "positive" else "")].add(address)
        best = _narrowed(found, self._is_chosen, self._is_offered, is_called)
        return [frozenset(group) for group in same.values() if group.intersection(best)]

    def seeds(self) -> Group:
        """Of all samplers. A language model's counts only where there is nothing else."""
        found = list(self._called("seed", "noise_seed")) or list(self._called("model_seed"))
        found = [a for a in found if self._makes(a[0]) - {"STRING", "INT"}] or found
        return frozenset(held for address in found for held in self._holders(address))

    def sizes(self, side: str) -> list[Group]:
        """Of the latents, or else of whatever has a size. `side` is width or height."""
        found = list(self._called(side)) or list(self._called(f"custom_{side}", f"output_{side}"))
        latents = [address for address in found if "LATENT" in self._makes(address[0])]
        same: dict[Any, set[Address]] = defaultdict(set)
        for address in _narrowed(latents or found, self._is_chosen):
            held = self._holders(address, side)
            same[repr(self._value(min(held)))] |= held
        for address in found:  # a schedule that is made for the same size
            if self._makes(address[0]) & {"SIGMAS", "MODEL", "CONDITIONING"}:
                held = self._holders(address, side)
                same.get(repr(self._value(min(held))), set()).update(held)
        return list(map(frozenset, same.values()))

    def _starts(self, side: str) -> list[Address]:
        """The inputs that take a prompt in the end: of samplers, of services, or of other nodes."""
        conditioned = [
            address
            for address in self._called(*_SAMPLER_INPUTS[side])
            if "CONDITIONING" not in self._makes(address[0])
        ]
        samplers = [a for a in conditioned if self._makes(a[0]) & {"LATENT", "GUIDER"}]
        own = [a for a in self._called(*_OWN_PROMPTS[side]) if self._takes(a) == "STRING"]
        services = [a for a in own if not self._makes(a[0]) <= {"STRING", "CONDITIONING", "LATENT"}]
        texts = self._called("text") if side == "positive" else ()
        speakers = [a for a in texts if self._makes(a[0]) & {"AUDIO", "VIDEO"}]
        kinds = samplers, services, conditioned, speakers, [] if samplers else own
        return next((starts for starts in kinds if self._upstream(starts, side)), [])

    def _upstream(self, starts: Iterable[Address], side: str) -> list[Address]:
        waiting, seen = [(address, side) for address in starts], set()
        found: dict[Address, None] = {}
        while waiting:
            if (step := waiting.pop(0)) in seen:
                continue
            seen.add(step)
            address, side = step
            if not is_link(value := self._value(address)):
                is_table = "Extract" in self._kind(address[0])  # from which an entry is looked up
                if isinstance(value, str) and self._takes(address) == "STRING" and not is_table:
                    found[address] = None
            elif (node := value[0]) in self._nodes and self._kind(node) not in _DEAD_ENDS:
                output = self._output_name(value)
                side = next((it for it in _SAMPLER_INPUTS if it in output), side)
                inputs = self._nodes[node]["inputs"]
                has_both = any(map(_OTHER_SIDE["positive"].search, inputs)) or side in output
                for name in inputs:
                    is_other = has_both and _OTHER_SIDE[side].search(name)
                    is_text = self._takes((node, name)) not in _NO_TEXT
                    if is_text and not is_other and not _STEERING.search(name):
                        waiting.append(((node, name), side))
        return list(found)

    def _words(self, address: Address) -> list[str]:
        """What the user sees it called."""
        names = [address[1], *self._labels.get(address, ())]
        title = (self._nodes[address[0]].get("_meta") or {}).get("title")
        if title and title != self._types[address[0]].get("display_name"):
            names.append(str(title))
        return [name.casefold().replace("_", " ") for name in names]

    def _is_prose(self, address: Address) -> bool:
        words = self._words(address)
        takers = self._fed_by([address[0], 0]) if self._is_holder(address[0]) else []
        is_users = any(re.search(r"\buser\b", word) for word in words)
        return is_users or not any(map(_NOT_PROSE.search, [*words, *(it[1] for it in takers)]))

    def _mentions_prompt(self, address: Address) -> bool:
        return any(re.search(r"prompt|high level", word) for word in self._words(address))

    def _is_no_frame(self, address: Address) -> bool:
        """Text that other text is put into, or that is put into other text, is not the prompt."""
        takers = self._fed_by([address[0], 0]) if self._is_holder(address[0]) else [address]
        inputs = [(self._nodes[node]["inputs"], name) for node, name in takers]
        return not all(
            name in ("string", "replace")
            and is_link(own.get("replace" if name == "string" else "string"))
            and (name == "string" or not self._is_holder(address[0]))
            for own, name in inputs
        )

    def _is_chosen(self, address: Address) -> bool:
        """It is not only on the side of a switch that is off."""
        return address[0] in self._chosen and address not in self._off

    def _side_that_is_off(self, node: str) -> str | None:
        if "switch" not in self._nodes[node]["inputs"]:
            return None
        state = self._value(min(self._holders((node, "switch"))))
        return {True: "on_false", False: "on_true"}.get(state) if isinstance(state, bool) else None

    def _is_offered(self, address: Address) -> bool:
        """The user sees it without opening a subgraph."""
        return address in self._labels or ":" not in address[0]

    def _is_called(self, address: Address, side: str) -> bool:
        names = self._words(address)[1:]
        wanted = "(user |positive )?prompt|positive" if side == "positive" else "negative( prompt)?"
        return any(re.fullmatch(wanted, name) for name in names)

    def _holders(self, address: Address, side: str = "", depth: int = 0) -> set[Address]:
        """Where a number is typed. If it is computed instead, all inputs that get the result."""
        link = self._value(address)
        if not is_link(link) or link[0] not in self._nodes or depth > 50:
            return {address}
        node, inputs = link[0], self._nodes[link[0]]["inputs"]
        if self._is_holder(node):
            return self._holders((node, next(iter(inputs))), side, depth + 1)
        wanted = (side,) if side else ("seed", "noise_seed")
        if own := next(self._called(*wanted, among=[node]), None) or self._resized(node, side):
            return self._holders(own, side, depth + 1)
        operands = [
            (node, name)
            for name, value in inputs.items()
            if is_link(value) and name not in ("switch", self._side_that_is_off(node))
        ]
        if len(operands) == 1 and self._takes(operands[0]) in ("INT", "FLOAT"):
            return self._holders(operands[0], side, depth + 1)
        return set(self._fed_by(link))

    def _resized(self, node: str, side: str) -> Address | None:
        """The input that gives its size to the picture which this node measures."""
        for _ in self._nodes if side else ():
            inputs = self._nodes[node]["inputs"].items()
            links = [v for k, v in inputs if is_link(v) and self._takes((node, k)) == "IMAGE"]
            if len(links) != 1 or (node := links[0][0]) not in self._nodes:
                break
            if own := next(self._called(side, f"target_{side}", among=[node]), None):
                return own
            if re.search("scale|resize|crop|pad", self._kind(node), re.IGNORECASE):
                break
        return None

    def _all(self) -> Iterator[tuple[Address, Any]]:
        for node, spec in self._nodes.items():
            yield from (((node, name), value) for name, value in spec["inputs"].items())

    def _called(self, *names: str, among: Iterable[str] | None = None) -> Iterator[Address]:
        for node in self._nodes if among is None else among:
            inputs = self._nodes[node]["inputs"]
            yield from ((node, name) for name in inputs if name.rpartition(".")[2] in names)

    def _fed_by(self, link: list[Any]) -> list[Address]:
        return [address for address, value in self._all() if value == link]

    def _is_holder(self, node: str) -> bool:
        """It hands on the one value that is typed into it."""
        inputs = list(self._declared[node].values())
        return (
            len(inputs) == 1
            and self._makes(node) == {inputs[0].kind} != set()
            and bool(self._nodes[node]["inputs"])
        )

    def _takes(self, address: Address) -> str | None:
        """The type of what it gets."""
        declared, value = self._declared[address[0]].get(address[1]), self._value(address)
        if is_link(value) and value[0] in self._nodes:
            made = (self._types[value[0]].get("output") or ())[value[1] : value[1] + 1]
            if made and not str(made[0]).startswith(("*", "COMFY_")):
                return str(made[0])
        if declared and not declared.kind.startswith(("*", "COMFY_MATCH")):
            return declared.kind
        return "STRING" if isinstance(value, str) else None

    def _output_name(self, link: list[Any]) -> str:
        names = self._types[link[0]].get("output_name") or ()
        return "".join(names[link[1] : link[1] + 1]).lower()

    def _value(self, address: Address) -> Any:
        return self._nodes[address[0]]["inputs"].get(address[1])

    def _kind(self, node: str) -> str:
        return str(self._nodes[node]["class_type"])

    def _makes(self, node: str) -> set[str]:
        return set(map(str, self._types[node].get("output") or ()))
