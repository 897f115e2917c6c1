"""The versioned JSON file of a tokenizer, and finding it in a folder or on the hub."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from motion_tokenizer.budget import ErrorBudget
from motion_tokenizer.codec import BudgetCodec
from motion_tokenizer.quantiser import Quantiser

FILE = "motion_tokenizer.json"


def save(codec: Any, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    q = codec.quantiser
    stored = {"version": 1, "budget": asdict(q.budget), "step": q.step, "centres": q.centres}
    (folder / FILE).write_text(json.dumps(stored | {"tokens": codec.merged}, separators=(",", ":")))


def load(name: str | os.PathLike[str], revision: str | None) -> BudgetCodec:
    stored = json.loads((Path(name) / FILE).read_bytes())
    centres = {int(width): tuple(means) for width, means in stored["centres"].items()}
    quantiser = Quantiser(ErrorBudget(**stored["budget"]), stored["step"], centres)
    return BudgetCodec(quantiser, [tuple(token) for token in stored["tokens"]])
