import json
import random
import shutil
from contextlib import closing

import numpy as np
from safetensors.numpy import save_file

from support import stores
from warmstart.batch import jobs
from warmstart.batch.graph.files import WorkflowFile
from warmstart.batch.graph.workflow import Workflow
from warmstart.batch.keys import Runs
from warmstart.batch.output.results import Results
from warmstart.batch.output.views import Batch
from warmstart.batch.tables.columns import Columns, Row
from warmstart.batch.used_files import UsedFiles, sampled_stamp

NODES = {"1": {"class_type": "Save", "inputs": {"text": "", "seed": 0}}}
TYPES = {
    "Save": {"output_node": True, "input": {"required": {"text": ["STRING"], "seed": ["INT"]}}}
}


def test_a_folder_of_the_first_release_resumes(tmp_path):
    path = shutil.copy(stores.FIXTURES / "results-1.jsonl", tmp_path / "results.jsonl")
    record = json.loads(path.read_bytes())
    (tmp_path / record["files"][0]["name"]).write_bytes(b"picture")
    rows = [Row(line, {"text": "a café", "seed": seed}) for line, seed in ((2, "7"), (3, "8"))]
    workflow, files = Workflow(WorkflowFile(NODES), TYPES), UsedFiles(None, {})
    listed = jobs.make(workflow, Runs(workflow, files), Columns(workflow.inputs), rows)
    for _ in range(2):
        with closing(Results(tmp_path)) as results:
            assert results.to_do(listed, workflow, files) == listed[1:]
            results.begin(Batch("", listed, {}), {})
        # Later releases have to give this job the same key.
        assert json.loads(path.read_bytes()) == record | {"key": "993f3f82150ec1d3", "format": 2}


def test_a_models_stamp_follows_its_content_and_not_its_date(tmp_path):
    data = bytearray(random.Random(0).randbytes(2**23))
    stamps = []
    for changed in (slice(0), slice(0), slice(-1, None), slice(5_000_000, 5_020_000)):
        data[changed] = bytes(len(data[changed]))
        (tmp_path / "model").write_bytes(data)
        stamps.append(sampled_stamp(tmp_path / "model"))
    assert stamps[0] == stamps[1] and len(set(stamps)) == 3


def test_a_models_stamp_notices_a_change_to_any_one_small_tensor(tmp_path):
    large, stamps = np.zeros(2**21 + 1000, np.float32), set()
    for changed in (None, *range(8)):
        small = {f"{n}.norm": np.full(4, n == changed, np.float32) for n in range(8)}
        save_file(small | {f"{n}.weight": large for n in range(8)}, tmp_path / "model")
        stamps.add(sampled_stamp(tmp_path / "model"))
    assert len(stamps) == 9
