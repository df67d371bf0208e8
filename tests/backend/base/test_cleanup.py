import json
from pathlib import Path

import psutil

from support import processes

OWNER = """
import json, time
from warmstart.base.cleanup import TempFolder
temp = TempFolder()
child = temp.run([sys.executable, "-c", "import time; time.sleep(600)"])
print(json.dumps([child.pid, str(temp.path)]), flush=True)
time.sleep(600)
"""


def test_what_was_started_ends_when_its_owner_is_killed():
    with processes.python(OWNER) as owner:
        child, folder = json.loads(owner.stdout.readline())
        assert psutil.pid_exists(child) and Path(folder).is_dir()
        owner.kill()
    processes.wait_until(lambda: processes.is_gone(child) and not Path(folder).exists(), 30)
