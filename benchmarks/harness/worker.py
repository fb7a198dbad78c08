"""The process of one measurement: `worker MODULE:FUNCTION ARGUMENTS OUTPUT`."""

import asyncio
import inspect
import json
import pkgutil
import sys
from pathlib import Path

if __name__ == "__main__":
    function, arguments, output = sys.argv[1:]
    figures = pkgutil.resolve_name(function)(**json.loads(arguments))
    if inspect.iscoroutine(figures):
        figures = asyncio.run(figures)
    Path(output).write_text(json.dumps(figures))
