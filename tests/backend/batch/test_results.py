import json
import shutil
from contextlib import closing

from support import stores
from warmstart.batch import jobs
from warmstart.batch.job_file import Row
from warmstart.batch.results import Results
from warmstart.batch.workflow import Workflow

NODES = {"1": {"class_type": "Save", "inputs": {"text": "", "seed": 0}}}
TYPES = {
    "Save": {"output_node": True, "input": {"required": {"text": ["STRING"], "seed": ["INT"]}}}
}


def test_a_folder_of_the_first_release_resumes(tmp_path):
    path = shutil.copy(stores.FIXTURES / "results-1.jsonl", tmp_path / "results.jsonl")
    record = json.loads(path.read_bytes())
    (tmp_path / record["files"][0]["name"]).write_bytes(b"picture")
    rows = [Row(line, {"text": "a café", "seed": seed}) for line, seed in ((2, "7"), (3, "8"))]
    with closing(Results(tmp_path)) as results:
        to_do = results.resume(jobs.make(Workflow(NODES, TYPES), rows, []))
    assert [job.number for job in to_do] == [2]
    assert json.loads(path.read_bytes()) == record
