"""Results kept in a JSON file, so that the rivals need to run only once."""

import json
import os


class Cache:
    """Maps a dict that describes a run to its result. With no path, it keeps nothing."""

    def __init__(self, path):
        self.path = path

    def get(self, run):
        return self._read().get(json.dumps(run, sort_keys=True))

    def put(self, run, result):
        if self.path is None:
            return
        # Another process may be using the file: read it anew, and replace it in one move.
        results = self._read() | {json.dumps(run, sort_keys=True): result}
        scratch = self.path.with_suffix(f".{os.getpid()}.tmp")
        scratch.write_text(json.dumps(results, indent=0))
        scratch.replace(self.path)

    def _read(self):
        return json.loads(self.path.read_text()) if self.path and self.path.exists() else {}
