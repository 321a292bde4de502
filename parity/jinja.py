"""Renders templates with Jinja as transformers sets it up.

usage: jinja.py REQUEST REPLY
The request has Variables, and Cases that each start with a template. The reply has their outputs.
"""

import json
import sys
from pathlib import Path

from transformers.utils.chat_template_utils import _compile_jinja_template

if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text())
    outputs = [_compile_jinja_template(case[0]).render(**request["Variables"]) for case in request["Cases"]]
    Path(sys.argv[2]).write_text(json.dumps(outputs))
