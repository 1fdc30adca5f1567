"""Prints what vLLM's own parser makes of the command of examples/serve_vllm.py."""

import json
import runpy

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

serve_command = runpy.run_path("examples/serve_vllm.py")["serve_command"]
command = serve_command("org/model", 4, 2, 8123, ["--pipeline-parallel-size", "3"])
parser = FlexibleArgumentParser()
serve = ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
args = parser.parse_args(command[1:])
serve.validate(args)
print(json.dumps(vars(args), default=str))
