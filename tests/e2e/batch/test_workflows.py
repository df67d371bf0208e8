"""Workflows as people save them, and the names of their inputs, with real node types."""

import copy
import json

import pytest
from PIL import Image, PngImagePlugin

from support import comfyui_path
from support.comfyui import templates
from warmstart.batch.graph import lora_slots
from warmstart.batch.graph.files import WorkflowFile
from warmstart.batch.graph.workflow import Workflow

API = templates.FOLDER / "api"
PACK = {"python_module": "custom_nodes.pack", "output": ["MODEL", "CLIP"]}


def node(class_type, title=None, **inputs):
    return {"class_type": class_type, "inputs": inputs, "_meta": {"title": title}}


def sd15(**changed):
    """Its prompt is node 4, its negative 5, its latent 6 and its sampler 7."""
    nodes = {name: spec | {"_meta": {}} for name, spec in templates.read("SD1.5", API).items()}
    for name, inputs in changed.items():
        nodes[name[1:]]["inputs"] |= inputs
    return nodes


def blueprint(name):
    """One of ComfyUI's subgraphs, with its result shown."""
    saved = templates.read(name, comfyui_path() / "blueprints")
    sink = {"id": 9999, "type": "PreviewAny", "inputs": [{"name": "source", "link": 9999}]}
    saved["links"].append([9999, saved["nodes"][0]["id"], 0, 9999, 0, "*"])
    saved["nodes"].append(sink)
    return saved


def sent(planned, job=0):
    return planned.workflow.request(planned.batch.jobs[job].values, "x")


def named(planned, name):
    return [target.id for target in planned.workflow.inputs.find(name)]


@pytest.mark.parametrize("name", templates.NAMES)
def test_both_formats_of_a_template_are_the_same_workflow(plan, name):
    api, converted = plan(API / f"{name}.json"), plan(templates.FOLDER / f"{name}.json")
    assert templates.comparable(converted.workflow.nodes) == templates.comparable(
        api.workflow.nodes
    )
    untitled = plan({node: spec | {"_meta": {}} for node, spec in api.workflow.nodes.items()})
    assert named(untitled, "prompt") == named(converted, "prompt")
    assert named(untitled, "seed")[0].endswith((".seed", ".noise_seed"))


def test_prompt_is_the_positive_text_although_only_the_negative_has_that_name(plan):
    nodes = sd15() | {
        "4": node("TextEncodeQwenImageEditPlus", clip=["1", 1], prompt=["20", 0]),
        "5": node("TextEncodeQwenImageEditPlus", clip=["1", 1], prompt=""),
        "20": node("StringConcatenate", string_a=["21", 0], string_b=["22", 0], delimiter=" "),
        "21": node("PrimitiveString", "Trigger word", value="relight"),
        "22": node("PrimitiveStringMultiline", value="soft light"),
    }
    planned = plan(nodes)
    assert (named(planned, "prompt"), named(planned, "negative")) == (["22.value"], ["5.prompt"])


def test_a_side_keeps_its_text_through_a_node_that_takes_both(plan):
    planned = plan(API / "SDXL with ControlNet.json")
    (positive,), (negative,) = map(planned.workflow.inputs.find, ("prompt", "negative"))
    assert "doll" in positive.saved and positive is not negative


def test_prompt_is_on_the_side_of_a_switch_that_is_on(plan):
    for state, wanted in ((True, "21.value"), (False, "22.value")):
        nodes = sd15(n4={"text": ["20", 0]}) | {
            "20": node("ComfySwitchNode", switch=state, on_true=["21", 0], on_false=["22", 0]),
            "21": node("PrimitiveString", "With trigger", value="pixel art, a fox"),
            "22": node("PrimitiveString", "Prompt", value="a fox"),
        }
        assert named(plan(nodes), "prompt") == [wanted]


def test_prompt_is_what_goes_into_a_language_models_template(plan):
    planned = plan(blueprint("Text to Image (Ernie Image)"), "--set", "prompt=a fox")
    typed = [s for s in sent(planned)["prompt"].values() if s["inputs"].get("value") == "a fox"]
    assert [spec["class_type"] for spec in typed] == ["PrimitiveStringMultiline"]
    previews = [s for s in sent(planned)["prompt"].values() if s["class_type"] == "PreviewAny"]
    assert len(previews) > 1 and all("source" in spec["inputs"] for spec in previews)


def two_samplers(text):
    nodes = sd15(n8={"samples": ["21", 0]})
    nodes["20"] = node("CLIPTextEncode", clip=["1", 1], text=text or nodes["4"]["inputs"]["text"])
    second = {"positive": ["20", 0], "latent_image": ["7", 0], "seed": ["22", 0]}
    nodes["21"] = node("KSampler", **nodes["7"]["inputs"] | second)
    return nodes | {"22": node("PrimitiveInt", value=9)}


def test_seed_sets_every_sampler_unless_one_is_named(plan):
    assert named(plan(two_samplers(None)), "seed") == ["22.value", "7.seed"]
    (job,) = plan(two_samplers(None), "--set", "7.seed=2", "--set", "seed=1").batch.jobs
    assert job.describe()["inputs"] == {"22.value": 1, "7.seed": 2}


def test_two_prompts_are_one_only_if_they_are_the_same_text(plan):
    assert named(plan(two_samplers(None)), "prompt") == ["20.text", "4.text"]
    with pytest.raises(ValueError, match="'prompt' fits several inputs"):
        named(plan(two_samplers("sharp")), "prompt")


def test_a_size_is_set_where_it_is_typed_or_in_place_of_what_computes_it(plan):
    nodes = sd15(n6={"width": ["20", 0], "height": ["22", 1]}) | {
        "20": node("PrimitiveInt", value=64),
        "21": node("EmptyImage", width=8, batch_size=1, color=0),
        "22": node("ResolutionSelector", aspect_ratio="1:1 (Square)", megapixels=1),
    }
    planned = plan(nodes, "--set", "width=80", "--set", "height=96")
    assert planned.batch.jobs[0].describe()["inputs"] == {"20.value": 80, "6.height": 96}


def test_a_subgraph_is_named_by_its_title_and_the_inputs_that_it_shows(plan):
    saved = blueprint("Text to Image (Qwen-Image)")
    host = saved["nodes"][0] | {"title": "Hero shot"}
    saved["nodes"][0] = host
    planned = plan(saved)
    assert named(planned, "hero shot.text") == named(planned, "text") == named(planned, "prompt")
    assert named(planned, f"{host['id']}.width") == named(planned, "width")


def test_an_input_that_leads_nowhere_is_named(plan, notices):
    plan(sd15() | {"20": node("PrimitiveInt", value=1)}, "--set", "20.value=2")
    assert notices == ["'20.value' has no effect, since node 20 leads to no output."]


def test_a_custom_combo_has_the_index_of_its_choice(plan):
    combo = {"id": 1, "type": "CustomCombo", "widgets_values": ["b", 0, "a", "b", "c", ""]}
    sink = {"id": 2, "type": "PreviewAny", "inputs": [{"name": "source", "link": 1}]}
    saved = {"nodes": [combo, sink], "links": [[1, 1, 1, 2, 0, "INT"]]}
    assert sent(plan(saved))["prompt"]["1"]["inputs"]["index"] == 1
    planned = plan(saved, "--each", "choice=c,d")
    assert sent(planned)["prompt"]["1"]["inputs"]["index"] == 2
    assert "'d', which is not in ComfyUI's list" in planned.batch.jobs[1].problem


def test_power_lora_loaders_slots_are_inputs(plan, node_types, tmp_path):
    types = node_types | {lora_slots.NODE: PACK}
    slot = {"on": False, "lora": "small_lora.safetensors", "strength": 1}
    nodes = sd15(n2={"model": ["20", 0]})
    nodes["20"] = node(lora_slots.NODE, model=["1", 0], lora_1=slot)
    (tmp_path / "jobs.csv").write_text(
        "lora,strength,lora_2,20.lora_2.strength\n"
        ",0.5,,\nsmall_lora_other,0.5,,\n,,small_lora,-1\nNone,,,\nabsent,,,\n"
    )
    planned = plan(nodes, "--jobs", tmp_path / "jobs.csv", types=types)
    slots = [sent(planned, n)["prompt"]["20"]["inputs"] for n in range(4)]
    assert slots[0]["lora_1"] == slot | {"strength": 0.5}
    assert slots[1]["lora_1"] == {
        "on": True,
        "lora": "small_lora_other.safetensors",
        "strength": 0.5,
    }
    assert (slots[2]["lora_1"], slots[2]["lora_2"]) == (slot, slot | {"on": True, "strength": -1})
    assert not slots[3]["lora_1"]["on"]
    *good, skipped_by_the_pack = (job.problem for job in planned.batch.jobs)
    assert not any(good) and "'absent', which is not in ComfyUI's list" in skipped_by_the_pack


def test_a_pack_that_reads_tags_and_wildcards_gets_them(plan, node_types):
    text = ["STRING", {"dynamicPrompts": False}]
    reader = PACK | {"input": {"required": {"text": text}}, "output": ["MODEL", "STRING"]}
    nodes = sd15(n4={"text": ["20", 1]}) | {"20": node("Reader", text="")}
    planned = plan(nodes, "--set", "prompt={a|b} <lora:x:1>", types=node_types | {"Reader": reader})
    assert planned.batch.jobs[0].describe()["inputs"] == {"20.text": "{a|b} <lora:x:1>"}
    assert planned.batch.jobs[0].problem is None


def test_a_workflow_without_our_nodes_has_no_code_to_wait_for(plan):
    stock = {"1": node("PreviewAny", source="")}
    assert plan(sd15()).workflow.uses_warmstart and not plan(stock).workflow.uses_warmstart


def test_whole_numbers_in_the_ui_format_may_have_a_point(plan):
    pointed = plan(json.loads(json.dumps(templates.read("SD1.5")), parse_int=float))
    assert pointed.workflow.nodes == plan(templates.read("SD1.5")).workflow.nodes


def test_a_saved_workflows_wildcards_are_picked_by_each_jobs_seed(plan):
    saved = templates.read("SD1.5")
    saved["nodes"][3]["widgets_values"] = ["{a|b|c|d}" * 20 + "// a comment"]
    runs = [plan(saved, "--each", f"seed={seeds}") for seeds in ("1,2", "2,1")]
    (a, b), (c, d) = ([sent(it, n)["prompt"]["4"]["inputs"]["text"] for n in (0, 1)] for it in runs)
    assert a == d != b == c and len(a) == 20


def test_a_key_follows_what_runs_and_nothing_else(plan):
    def key(nodes, *options):
        return plan(nodes, *options).batch.jobs[0].key

    assert key(sd15(), "--set", "seed=5") == key(sd15(n7={"seed": 5})) != key(sd15())
    assert key(templates.read("SD1.5")) == key(sd15())
    assert key(sd15(n7={"seed": 6}), "--set", "seed=5") == key(sd15(n7={"seed": 5}))
    assert key(sd15(n7={"cfg": 4})) == key(sd15(n7={"cfg": 4.0})) != key(sd15(n7={"cfg": 4.5}))
    assert key(sd15(n7={"seed": 5, "steps": 6})) != key(sd15(n7={"seed": 6, "steps": 5}))
    assert key(sd15(n7={"positive": ["5", 0], "negative": ["4", 0]})) != key(sd15())
    same = sd15(n9={"filename_prefix": "new"}, n2={"when": "before_sampling"})
    assert key(same | {"20": node("PrimitiveInt", "Unused", value=1)}) == key(sd15())
    linked = sd15(n7={"seed": ["20", 0]}) | {"20": node("PrimitiveInt", value=1)}
    assert key(linked, "--set", "7.seed=5") == key(sd15(n7={"seed": 5}))


def layout_of(request):
    return request.get("extra_data", {}).get("extra_pnginfo", {}).get("workflow")


@pytest.mark.parametrize(
    "name", ["Text to Image (Qwen-Image)", "Text to Image (Ernie Image)", None]
)
def test_a_jobs_layout_is_the_workflow_with_its_values(plan, name):
    saved = blueprint(name) if name else templates.read("SD1.5")
    before = copy.deepcopy(saved)
    planned = plan(saved, "--set", 'prompt={"a": 1}', "--each", "seed=3,4", "--set", "width=80")
    for job in (1, 0):
        request = sent(planned, job)
        assert sent(plan(layout_of(request)))["prompt"] == request["prompt"]
    assert planned.workflow.file.layout == before


def test_a_layout_that_would_run_something_else_is_left_out(plan):
    assert layout_of(sent(plan(templates.read("SD1.5"), "--set", "prompt=http://a"))) is None


def test_a_picture_is_the_workflow_that_made_it(plan, tmp_path):
    request = sent(plan(templates.read("SD1.5"), "--set", "seed=77"))
    request["prompt"]["7"] |= {"is_changed": ["stale"]}
    texts = PngImagePlugin.PngInfo()
    texts.add_text("prompt", json.dumps(request["prompt"]))
    texts.add_text("workflow", json.dumps(templates.read("SD1.5")))  # with another seed
    picture, exif = Image.new("RGB", (8, 8)), Image.Exif()
    exif[0x0110] = f"prompt:{json.dumps(request['prompt'])}"
    picture.save(tmp_path / "made.PNG", pnginfo=texts)
    picture.save(tmp_path / "made.webp", exif=exif)
    picture.save(tmp_path / "edited.png")
    for name in ("made.webp", "made.PNG"):
        again = sent(plan(tmp_path / name))
        assert again["prompt"]["7"]["inputs"]["seed"] == 77
        assert "is_changed" not in again["prompt"]["7"]
    assert sent(plan(layout_of(again)))["prompt"]["7"]["inputs"]["seed"] == 77
    with pytest.raises(ValueError, match=r"edited\.png holds no workflow"):
        plan(tmp_path / "edited.png")


def test_a_missing_node_is_named_with_its_pack(plan):
    saved = templates.read("SD1.5")
    saved["nodes"][6] |= {"type": "FancySampler", "properties": {"cnr_id": "fancy-pack"}}
    saved["nodes"][5] |= {"type": "FancyLatent", "properties": {}}
    with pytest.raises(ValueError) as refusal:
        plan(saved)
    assert str(refusal.value) == (
        "ComfyUI has no 'FancyLatent' (node 6). Install its pack. "
        "ComfyUI has no 'FancySampler' (node 7). Install its pack, fancy-pack"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"1": {"class_type": "EmptyImage",\n"inputs": {},}}', "is not JSON .*line 2"),
        ("[" * 100_000, "nested too deeply"),
        ('{"version": 1}', "is not a workflow"),
        ('{"1": {"class_type": "Unheard", "inputs": {}}}', "ComfyUI has no 'Unheard'"),
        ('{"1": {"inputs": {}, "_meta": {"title": "Lost"}}}', "has no 'Lost' .*Install its pack"),
        ('{"prompt": {"1": {"class_type": "EmptyImage", "inputs": {}}}}', "has no output"),
        ('{"nodes": []}', "cannot be converted"),
        ('{"nodes": [{"id": 1, "type": "workflow>a"}], "links": []}', "node 1 .* group nodes"),
        ('{"nodes": [{"id": 1, "type": "WebcamCapture"}], "links": []}', "work in the browser"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_workflow_is_refused_with_its_cause(plan, tmp_path, content, cause):
    (tmp_path / "bad.json").write_text(content, encoding="utf-8")
    with pytest.raises(ValueError, match=cause):
        plan(tmp_path / "bad.json")


def test_jobs_compile_before_sampling_unless_a_lone_worker_is_told_otherwise(node_types):
    def when(chosen, **settings):
        flow = Workflow(WorkflowFile(sd15(n2={"when": chosen})), node_types, **settings)
        return flow.request({}, "x")["prompt"]["2"]["inputs"]["when"]

    assert when("auto") == when("background", same_bits=True) == "before_sampling"
    assert when("background") == "background"
