import signal
import sys
from types import SimpleNamespace

import pytest

from unswayed.cli import main


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process. A traceback would fail the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    handler = signal.getsignal(signal.SIGTERM)

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["unswayed", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        code = stopped.value.code
        if isinstance(code, str):
            code, err = 1, err + code
        return SimpleNamespace(code=code, out=out, err=err)

    yield run
    signal.signal(signal.SIGTERM, handler)
