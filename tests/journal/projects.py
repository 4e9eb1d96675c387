"""A user's script and modules in a folder, run again and again in this process as if each time in a new one."""

import importlib
import itertools
import os
import sys
import textwrap


class Project:
    def __init__(self, tmp_path, monkeypatch):
        self.folder, self.journal = tmp_path / "project", tmp_path / "run.db"
        self.folder.mkdir()
        monkeypatch.syspath_prepend(self.folder)
        monkeypatch.chdir(self.folder)
        self._times = itertools.count(1_700_000_000, 2)

    def write(self, files):
        for name, text in files.items():
            path, text = self.folder / name, textwrap.dedent(text)
            if not path.exists() or path.read_text() != text:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)
                os.utime(path, (next(self._times),) * 2)  # Python's bytecode cache goes by whole seconds

    def forget_modules(self):
        tops = {path.stem for path in self.folder.iterdir()}
        for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def load(self, script, **names):
        """The script's globals."""
        self.forget_modules()
        names["__name__"] = "__main__"
        exec(compile(textwrap.dedent(script), "script.py", "exec"), names)
        return names
