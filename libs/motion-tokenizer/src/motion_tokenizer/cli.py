"""The `motion-tokenizer` command."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from motion_tokenizer.budget import DEFAULT_TOLERANCE, Kind, path_errors
from motion_tokenizer.coding.vocabulary import DEFAULT_VOCAB_SIZE
from motion_tokenizer.errors import InputError
from motion_tokenizer.recordings import Windows, read_windows
from motion_tokenizer.tokenizer import MotionTokenizer

app = typer.Typer(
    help="Fit a motion tokenizer on .npy or .npz files, and measure its tokens and error.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)

Files = Annotated[
    list[Path],
    typer.Argument(
        help="Windows [n, steps, channels], recordings [frames, channels] or poses [frames, hands, 7]."
    ),
]
Fps = Annotated[float | None, typer.Option(help="Frame rate of the files that do not store an `fps`.")]
Seconds = Annotated[float, typer.Option(help="Length of a window.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]
WINDOWS_PER_CALL = 4096


@app.command()
def fit(
    files: Files,
    out: Annotated[Path, typer.Option(help="Folder to save the tokenizer in.")],
    tolerance: Annotated[
        float,
        typer.Option(help="Most RMS error of a window: metres of path, or with --values your own units."),
    ] = DEFAULT_TOLERANCE,
    rotation_tolerance: Annotated[
        float | None, typer.Option(help="The same for rotation, in radians.")
    ] = None,
    vocab_size: int = DEFAULT_VOCAB_SIZE,
    values: Annotated[
        bool,
        typer.Option("--values", help="6 or 12 channels are plain values, such as joints, not wrist deltas."),
    ] = False,
    wrist: Annotated[
        bool, typer.Option("--wrist", help="6 or 12 channels are wrist deltas. Poses need no flag.")
    ] = False,
    fps: Fps = None,
    seconds: Seconds = 1.0,
    as_json: AsJson = False,
) -> None:
    """Fit a vocabulary, save it, and report on the files that it was fitted on."""
    if values and wrist:
        raise InputError("pass --values or --wrist, not both")
    sources = {path: read_windows(path, fps, seconds) for path in files}
    parts = [part for source in sources.values() for part in source]
    kind: Kind | None = None
    if values:
        kind = "values"
    elif wrist or all(part.from_poses for part in parts):
        kind = "wrist"
    windows = (window for part in parts for window in part.values)
    tokenizer = MotionTokenizer.fit(windows, tolerance, rotation_tolerance, vocab_size, kind=kind)
    tokenizer.save_pretrained(out)
    _print([_measure(tokenizer, path, source) for path, source in sources.items()], as_json)
    typer.echo(f"Saved {tokenizer} in {out}", err=True)


@app.command()
def report(
    files: Files,
    tokenizer: Annotated[
        str | None, typer.Option(help="A folder or hub id, ours or FAST's. Left out, the shipped vocabulary.")
    ] = None,
    fps: Fps = None,
    seconds: Seconds = 1.0,
    as_json: AsJson = False,
) -> None:
    """Report tokens per second of motion and round-trip error."""
    opened = MotionTokenizer.default() if tokenizer is None else MotionTokenizer.from_pretrained(tokenizer)
    _print([_measure(opened, path, read_windows(path, fps, seconds)) for path in files], as_json)


def main() -> None:
    try:
        app()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")


def _measure(tokenizer: MotionTokenizer, path: Path, source: list[Windows]) -> dict[str, Any]:
    is_wrist = tokenizer.budget is not None and tokenizer.budget.kind == "wrist"
    tokens, errors = 0, []
    for values, *_ in source:
        for first in range(0, len(values), WINDOWS_PER_CALL):
            batch = values[first : first + WINDOWS_PER_CALL]
            try:
                ids = tokenizer.encode(batch)
            except InputError as error:
                raise InputError(f"{path}, counting from window {first}: {error}") from None
            tokens += sum(map(len, ids))
            decoded = tokenizer.decode(ids, steps=batch.shape[1], channels=batch.shape[2])
            if is_wrist:
                metres, radians = path_errors(batch, decoded)
                errors.append([1000 * metres, np.degrees(radians)])
            else:
                errors.append([np.sqrt(np.square(decoded - batch).mean(axis=(1, 2)))])
    figures = {
        "file": str(path),
        "windows": sum(len(part.values) for part in source),
        "tokens_per_second": tokens / sum(len(part.values) * part.seconds for part in source),
    }
    units = ("mm", "degrees") if is_wrist else ("error",)
    for unit, each in zip(units, np.concatenate(errors, axis=1), strict=True):
        figures |= {f"rms_{unit}": float(np.sqrt(np.mean(each**2))), f"worst_{unit}": float(each.max())}
    return figures


def _print(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(rows))
        return
    table = [[key.replace("_", " ") for key in rows[0]]]
    table += [
        [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row.values()] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())
