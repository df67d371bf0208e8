"""When ComfyUI is told to run a node that reads a file again."""

import folder_paths
import pytest

import nodes  # noqa: F401  (it has the stock loader)
from plugin.nodes import onediff
from plugin.nodes.comfyui.file_changes import FileChanges


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "checkpoints", ([str(tmp_path)], {}))
    for name in "ab":
        (tmp_path / name).write_text("1")
    return FileChanges("checkpoints")


def test_linked_name_follows_the_files_that_were_read_and_no_other(files, tmp_path):
    first = files.fingerprint(None)
    files.note("a")
    (tmp_path / "b").write_text("22")
    assert files.fingerprint(None) == first
    (tmp_path / "a").write_text("22")
    second = files.fingerprint(None)
    assert first != second == files.fingerprint(None)
    (tmp_path / "a").unlink()
    assert files.fingerprint(None) not in (first, second)


def test_change_counts_even_if_another_node_has_read_the_new_file_first(files, tmp_path):
    files.note("a")
    before = files.fingerprint(None)
    (tmp_path / "a").write_text("22")
    files.note("a")
    assert files.fingerprint(None) != before


@pytest.mark.parametrize("name", ["a", None], ids=["typed", "linked"])
def test_checkpoint_loader_runs_again_for_an_overwritten_file(files, tmp_path, monkeypatch, name):
    monkeypatch.setattr(onediff, "_checkpoints", files)
    with pytest.raises(Exception, match=r"(?i)pickle|load"):  # it is read, but is no checkpoint
        onediff.OldCheckpointLoader.execute("a", "disable")
    before = onediff.OldCheckpointLoader.fingerprint_inputs(ckpt_name=name)
    (tmp_path / "a").write_text("22")
    assert onediff.OldCheckpointLoader.fingerprint_inputs(ckpt_name=name) != before
