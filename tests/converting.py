"""llama.cpp's converter for tiny models, whose tokenizer it would not know."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from headshear.formats.gguf import converter


@contextmanager
def quick_converter(script):
    """Within it, headshear's calls of the converter go to converter_server.py."""
    command = [sys.executable, Path(__file__).with_name("converter_server.py"), script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def run(command, **_):
            print(json.dumps(command[2:]), file=server.stdin, flush=True)
            status, said = json.loads(server.stdout.readline())
            return subprocess.CompletedProcess(command, status, "", said)

        with mock.patch.object(converter, "subprocess", mock.Mock(run=run)):
            yield
