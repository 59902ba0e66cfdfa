"""Writes reference.json: five steps of fine-tuning, as transformers computes them on one device."""

from __future__ import annotations

import json
from pathlib import Path

import torch
import transformers

MODEL, STEPS, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 5, 20
SENTENCES = [
    "Each rank keeps one slice of every weight, borrows the rest just before it is needed, and "
    "gives it back soon after.",
    "A training job that loses a few kilobytes on every step looks healthy for hours and is then "
    "killed without a warning.",
    "When two ranks call different collectives, both wait for ever, and the only sign of it is a "
    "log that has stopped.",
    "The gradient of a replicated weight must be summed over all the ranks that used it, or each "
    "one learns its own model.",
]


def curves(tokens: torch.Tensor, dtype: torch.dtype) -> dict[str, list[float]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    found: dict[str, list[float]] = {"loss": [], "grad_norm": []}
    for _ in range(STEPS):
        logits = model(tokens[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])
        loss.backward()
        found["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        found["loss"].append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return found


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = [tokenizer(each)["input_ids"][:LENGTH] for each in SENTENCES]
    reference = {
        "model": MODEL,
        "method": f"reference.py, on PyTorch {torch.__version__.partition('+')[0]} and "
        f"transformers {transformers.__version__}",
        "token_ids": tokens,
        "float64": curves(torch.tensor(tokens), torch.float64),
        "float32": curves(torch.tensor(tokens), torch.float32),
    }
    fields = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in reference.items())
    Path(__file__).with_suffix(".json").write_text("{\n" + ",\n".join(fields) + "\n}\n")


if __name__ == "__main__":
    main()
