"""The `thinkworld` command. Each subcommand imports what it needs, so that `--help` is instant."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from thinkworld_episodes import InputError
from thinkworld_evaluation import commands
from thinkworld_evaluation.commands import AsJson, Data, Fps, Instruction, Reader, Split
from thinkworld_policy.command import as_command

app = typer.Typer(
    help="Train and evaluate ThinkWorld policies.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. Naming it again resumes.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Changes a setting.")]
Embodiment = Annotated[str | None, typer.Option(metavar="NAME_OR_FILE", help="A preset, or a TOML file.")]


@app.command()
def demo(
    out: Out = None,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="The same steps, briefly, with no download.")
    ] = False,
    blind: Annotated[bool, typer.Option("--blind", help="The baseline that is given blank images.")] = False,
    overrides: Overrides = None,
) -> None:
    """Record demonstrations in Meta-World, train all four stages, evaluate, and write a report."""
    name, settings = "demo-smoke" if smoke else "demo", overrides or []
    if blind:
        name, settings = f"{name}-blind", ["model.prompt.blind=true", *settings]
    train("smoke" if smoke else "demo", out=out or Path("runs", name), overrides=settings)


@app.command()
def inspect(
    path: Annotated[str, typer.Argument(help="A dataset's folder, file or hub id.")],
    embodiment: Embodiment = None,
    sheet: Annotated[Path | None, typer.Option(metavar="PNG", help="Draw one sample here.")] = None,
    write_embodiment: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a starting embodiment file.")
    ] = None,
    fps: Fps = None,
    instruction: Instruction = None,
    split: Split = None,
    reader: Reader = None,
    as_json: AsJson = False,
) -> None:
    """Say what a dataset holds, which losses it can feed, and what is wrong with it."""
    import thinkworld_episodes as episodes

    (config,) = commands.source_configs(
        [path], embodiment=embodiment, fps=fps, instruction=instruction, split=split, reader=reader
    )
    found = episodes.inspect_source(config)
    if not found.episodes:
        cause = f" ({found.problems[0]})" if found.problems else ""
        raise InputError(f"{path} lists no episodes{cause}: record or download some.")
    print(found.model_dump_json() if as_json else found.describe())
    if sheet:
        print(f"Contact sheet: {episodes.contact_sheet(config, sheet)}", file=sys.stderr)
    if write_embodiment:
        print(f"Embodiment file: {episodes.write_embodiment(config, write_embodiment)}", file=sys.stderr)


@app.command()
def train(
    recipe: Annotated[str, typer.Argument(help="A shipped recipe, such as robot or tiny, or a TOML file.")],
    data: Data = None,
    out: Out = None,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print sizes, tokens and memory.")] = False,
    embodiment: Embodiment = None,
    fps: Fps = None,
    instruction: Instruction = None,
    split: Split = None,
    reader: Reader = None,
) -> None:
    """Train a recipe. The options that say how to read --data leave videos and questions beside a robot alone."""
    sources = commands.training_configs(
        data, embodiment=embodiment, fps=fps, instruction=instruction, split=split, reader=reader
    )

    from thinkworld_evaluation import print_results
    from thinkworld_policy.checkpoint.folders import require_hub
    from thinkworld_trainer import engine, load_recipe, training
    from thinkworld_trainer.dry_run import dry_run as describe

    loaded = load_recipe(recipe, sources, overrides or (), needs_init=not dry_run)
    if dry_run:
        print(*describe(loaded), sep="\n")
        return
    out, target = out or Path("runs", Path(recipe).stem), loaded.model.target
    if loaded.simulation and not (loaded.data.sources or loaded.init or target.random_init or out.exists()):
        require_hub(target.model)  # Before the demonstrations are recorded.
    try:
        results = training.train(loaded, out)
    except engine.Stopped as stopped:
        print(stopped, file=sys.stderr)
        raise typer.Exit(130) from None
    if results is not None:
        print_results(results)
        if "best" in results:
            print(f"Best: {out / 'best'}, from {results['best']['stage']} step {results['best']['step']:,}")
        print(f"Checkpoint: {out / 'checkpoint'}\nReport: {out / 'report.html'}")


app.command("eval")(commands.evaluate)
app.command()(commands.report)


@app.command()
def push(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint's folder or a run folder.")],
    repo_id: Annotated[str, typer.Argument(help="The hub id, as owner/name.")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone download it.")] = False,
) -> None:
    """Upload a checkpoint to the Hugging Face hub, with a model card."""
    from thinkworld_policy.hub import push_to_hub

    print(push_to_hub(checkpoint, repo_id, private=not public))


def main() -> None:
    arguments = sys.argv[1:] or ["--help"]
    with as_command():
        try:
            sys.exit(app(arguments, prog_name="thinkworld", standalone_mode=False) or 0)
        except typer.TyperException as error:
            # A mistake in the command line, to which typer would give four lines.
            context, message = getattr(error, "ctx", None), error.format_message()
            sentence = message if message.endswith((".", "?")) else f"{message}."
            command = context.command_path if context else "thinkworld"
            print(f"Error: {sentence} See `{command} --help`.", file=sys.stderr)
            sys.exit(2)
