"""Runs the `flashkiln` command in a child process."""

import json
import os
import subprocess
from typing import Any

from _flashkiln_native import PREFIX, nvrtc_folders


def run_for_json(*arguments: object, quiet: bool) -> dict[str, Any]:
    """Return the object that the command prints under --json. If it failed, the object has the member "error".

    Unless `quiet`, the command's warnings and progress go to this process's standard error. If `quiet`, they are the
    object's member "warnings".
    """
    folders = ":".join(filter(None, (os.environ.get("FLASHKILN_NVRTC_DIRS"), nvrtc_folders())))
    # The problems that the command plans are not the application's, so they stay out of its record.
    environment = os.environ | {"FLASHKILN_NVRTC_DIRS": folders, "FLASHKILN_RECORD": ""}
    command = [str(PREFIX / "bin" / "flashkiln"), *map(str, arguments), "--json"]
    errors = subprocess.PIPE if quiet else None
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=errors, check=False)
    found = json.loads(done.stdout) if done.stdout else {"error": f"the command ended with status {done.returncode}"}
    return {"warnings": (done.stderr or b"").decode(errors="replace").splitlines(), **found}
