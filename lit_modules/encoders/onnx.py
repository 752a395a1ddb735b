"""An encoder's network as an ONNX graph."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from datamodules.errors import UserError

FILE = "model.onnx"
USAGE = f"""## ONNX

`{FILE}` gives the network's logits, in the order of `id2label` in `config.json`. It takes the texts described above.

```python
import numpy as np
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file("model/tokenizer.json")
tokenizer.enable_truncation({{max_length}})
tokenizer.enable_padding(pad_id={{pad_id}})
session = InferenceSession("model/{FILE}")


def logits(texts):
    rows = tokenizer.encode_batch(texts)
    parts = {{{{"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}}}}
    inputs = {{{{one.name: np.array([getattr(row, parts[one.name]) for row in rows]) for one in session.get_inputs()}}}}
    return session.run(None, inputs)[0]
```"""


def check_onnx() -> None:
    if not find_spec("onnxscript"):
        raise UserError("--format onnx needs the extra `onnx`. Install it: pip install onnx onnxscript onnxruntime.")


def write_onnx(network: Any, max_length: int, folder: Path) -> str:
    """Gives what the model card must say of it."""
    # Padding in the example keeps the mask in the graph.
    inputs = {"input_ids": torch.full((2, 7), 5), "attention_mask": torch.tensor([[1] * 7, [1] * 4 + [0] * 3])}
    if getattr(network.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.zeros(2, 7, dtype=torch.long)
    torch.onnx.export(
        network.eval(),
        f=folder / FILE,
        kwargs=inputs,
        output_names=["logits"],
        dynamic_shapes={name: {0: "rows", 1: "tokens"} for name in inputs},
        external_data=False,
        verbose=False,
    )
    return USAGE.format(max_length=max_length, pad_id=network.config.pad_token_id or 0)
