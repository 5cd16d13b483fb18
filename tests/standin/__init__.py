"""Stand-ins for what needs a GPU: TensorRT-LLM's Triton backend and its tools.

They follow NVIDIA's source and documentation. None of them has been compared with the real thing on a GPU.
"""

import json
from pathlib import Path

CONTRACT = json.loads(Path(__file__).with_name("contract.json").read_bytes())
