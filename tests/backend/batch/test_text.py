import zipfile

import pytest
from PIL import Image

from warmstart.batch import text
from warmstart.batch.tables.job_file import JobFile


@pytest.mark.parametrize("content", ["prompt\né\n", "prompt\n狐\n", "name\nЯ", "seed\n1\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_a_short_file_in_any_unicode_is_the_same_text(tmp_path, content, encoding):
    (tmp_path / "jobs.csv").write_text(content, encoding, newline="\r\n")
    assert text.read(tmp_path / "jobs.csv", "") == content


def test_an_archive_or_a_picture_is_refused_as_no_text(tmp_path):
    with zipfile.ZipFile(tmp_path / "jobs.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("jobs.csv", "seed\n1\n")
    Image.new("RGB", (8, 8)).save(tmp_path / "jobs.png")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"is not utf-8 text\. Save it as CSV"):
            JobFile(path, None)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "jobs.csv").open("wb") as file:
        file.truncate(text.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="larger than the limit of 64 MiB"):
        JobFile(tmp_path / "jobs.csv", None)
