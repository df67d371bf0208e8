"""The hidden node with which the panel's own jobs order their work and hand in their results."""

from typing import Any

from comfy_api.latest import io

from ..comfyui.services import services

WAYPOINT = "WarmstartWaypoint"


class Waypoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        schema = io.Schema(
            node_id=WAYPOINT,
            display_name="Waypoint",
            category="Warmstart/internal",
            description="The panel uses it in its own jobs. In a workflow it does nothing.",
            inputs=[
                io.AnyType.Input("value", tooltip="It is passed on."),
                io.String.Input("name", tooltip="What the panel calls this place."),
                io.AnyType.Input("after", optional=True, tooltip="It only has to run first."),
            ],
            outputs=[io.AnyType.Output(is_output_list=True, tooltip="The value.")],
            is_input_list=True,
            is_output_node=True,
        )
        schema.is_dev_only = True  # a ComfyUI that is too old would refuse it as an argument
        return schema

    @classmethod
    def execute(cls, value: list[Any], name: list[str], after: object = None) -> io.NodeOutput:
        return io.NodeOutput(services.listener.reach(name[0], value))
