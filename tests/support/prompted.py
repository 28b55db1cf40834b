"""The `baton` command, whose nodes say what a script tells them, while they compute and cache as ever.

`SCRIPT` is a JSON list of pairs: a text, and the reply to a prompt that has it. The first pair that fits is taken, and
becomes the request's grammar. Where the template has opened the reasoning, a thought comes first.
"""

import json
import os
from dataclasses import replace

from tokenizers import Tokenizer

from baton.cli.main import main
from baton_common.protocol.messages import GenerateCommand
from node_runtime.node import NodeStepLoop

tokenizer, script = Tokenizer.from_file(os.environ["TOKENIZER_FILE"]), json.loads(os.environ["SCRIPT"])
handle = NodeStepLoop.handle


def handle_with_script(node, command):
    if isinstance(command, GenerateCommand):
        prompt = tokenizer.decode(command.prompt)
        reply = next(reply for cue, reply in script if cue in prompt)
        reply = "I see.</think>\n\n" * prompt.endswith("<think>\n") + reply
        command = replace(command, sampling=replace(command.sampling, grammar=f"start: {json.dumps(reply)}"))
    handle(node, command)


NodeStepLoop.handle = handle_with_script
main()
