"""Runs llama.cpp's converter once for each line of arguments on stdin, without importing torch anew each time.

The converter knows a tokenizer by the ids of a real vocabulary, so here it is told that each is GPT-2's kind.
"""

import json
import os
import runpy
import sys
import tempfile
import traceback
from pathlib import Path

script = Path(sys.argv[1])
sys.path[:0] = [str(script.parent), str(script.parent / "gguf-py")]
import conversion  # noqa: E402
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast  # noqa: E402, F401

stock_class_of = conversion.get_model_class


def class_of(*arguments, **options):
    kind = stock_class_of(*arguments, **options)
    if hasattr(kind, "_set_vocab_gpt2"):
        kind.set_vocab = kind._set_vocab_gpt2
    return kind


conversion.get_model_class = class_of
conversion.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for line in sys.stdin:
    with tempfile.TemporaryFile("w+") as said:
        if os.fork() == 0:
            os.dup2(said.fileno(), 1)
            os.dup2(said.fileno(), 2)
            sys.argv = [str(script), *json.loads(line)]
            try:
                runpy.run_path(str(script), run_name="__main__")
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        said.seek(0)
        print(json.dumps([status, said.read()]), flush=True)
