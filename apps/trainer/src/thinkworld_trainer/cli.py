"""The `thinkworld` command. Each subcommand imports what it needs, so that `--help` is instant."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from thinkworld_episodes import InputError
from thinkworld_policy.command import as_command

app = typer.Typer(
    help="Train and evaluate ThinkWorld policies.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run folder. Naming it again resumes the run.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Changes a setting of the recipe.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def demo(
    out: Out = None,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="The same steps in under a minute, with no download.")
    ] = False,
    blind: Annotated[
        bool, typer.Option("--blind", help="The baseline that is given blank pictures.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Record demonstrations in Meta-World, train all four stages, evaluate, and write a report."""
    name = "demo" + "-smoke" * smoke + "-blind" * blind
    settings = ["model.prompt.blind=true"] * blind + (overrides or [])
    train("smoke" if smoke else "demo", out=out or Path("runs", name), overrides=settings)


@app.command()
def inspect(
    path: Annotated[str, typer.Argument(help="A dataset's folder, file or hub id.")],
    embodiment: Annotated[str | None, typer.Option(help="A preset's name or a TOML file.")] = None,
    sheet: Annotated[Path | None, typer.Option(metavar="PNG", help="Draw one sample here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say what a dataset holds, which losses it can feed, and what is wrong with it."""
    from thinkworld_episodes import SourceConfig, contact_sheet, inspect_source

    config = SourceConfig(path=path, embodiment=embodiment)
    found = inspect_source(config)
    if not found.episodes:
        cause = f" ({found.problems[0]})" if found.problems else ""
        raise InputError(f"{path} lists no episodes{cause}: record or download some.")
    if as_json:
        print(found.model_dump_json())
    else:
        print(found.summary)
        print(f"Listed: {found.episodes:,} episode{'s' * (found.episodes > 1)}, {found.frames:,} frames")
        print(f"Cameras: {', '.join(found.cameras) or 'none'}")
        print(f"Columns: {', '.join(f'{name} ({width})' for name, width in found.columns.items()) or 'none'}")
        print("Problems:" if found.problems else "No problems.", *found.problems, sep="\n  ")
    if sheet:
        print(f"Contact sheet: {contact_sheet(config, sheet)}", file=sys.stderr)


@app.command()
def train(
    recipe: Annotated[str, typer.Argument(help="A shipped recipe, such as tiny or paper, or a TOML file.")],
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="A dataset's folder or hub id. Repeat it to mix several."),
    ] = None,
    out: Out = None,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print sizes, tokens and memory. Fetches no weights, trains nothing."),
    ] = False,
) -> None:
    """Train a recipe."""
    from thinkworld_episodes.hub import hub_dataset

    for path in data or ():
        hub_dataset(path)  # Refuses a wrong path before torch is imported.

    from thinkworld_policy.checkpoint.folders import require_hub
    from thinkworld_trainer.recipe import load_recipe

    loaded = load_recipe(recipe, data or (), overrides or (), needs_init=not dry_run)
    if dry_run:
        from thinkworld_trainer.dry_run import dry_run as describe

        print(*describe(loaded), sep="\n")
        return
    out = out or Path("runs", Path(recipe).stem)
    target = loaded.model.target
    if loaded.simulation and not (loaded.data.sources or loaded.init or target.random_init or out.exists()):
        require_hub(target.model)  # Before the demonstrations are recorded.

    from thinkworld_trainer.comparison import train_all
    from thinkworld_trainer.faults import Stopped
    from thinkworld_trainer.tables import experiment_tables

    try:
        results = train_all(loaded, out)
    except Stopped as stopped:
        print(stopped, file=sys.stderr)
        raise typer.Exit(130) from None
    if results is not None:
        if "success" in results:
            _print_scores(results | {"tasks": results["per_task"]})
        for table in experiment_tables(results):
            print(f"\n{table}\n")
        print(f"Checkpoint: {out / 'checkpoint'}\nReport: {out / 'report.html'}")


@app.command("eval")
def evaluate(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint's folder or hub id.")],
    env: Annotated[str, typer.Option(metavar="NAME", help="metaworld, libero or libero-pro.")],
    tasks: Annotated[
        str,
        typer.Option(
            metavar="A,B",
            help="By default the Meta-World tasks that it learned, or LIBERO's spatial,object,goal,long."
            " One LIBERO task is goal/7.",
        ),
    ] = "",
    shift: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="none, object, position, semantic, task, environment, several, or all."
        ),
    ] = "",
    episodes: Annotated[
        int | None, typer.Option(metavar="PER_TASK", min=1, help="By default 15, or LIBERO's 50.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="No seed gives a scene that was recorded.")] = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For results and videos. Naming it again resumes.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes, each with its own model.")] = None,
    videos: Annotated[
        int | None, typer.Option(metavar="PER_TASK", min=0, help="Episodes to film. By default 1 with --out.")
    ] = None,
    max_steps: Annotated[int | None, typer.Option(min=1, help="Replaces the benchmark's step cap.")] = None,
    embodiment: Annotated[str | None, typer.Option(metavar="NAME", help="If several fit LIBERO.")] = None,
    image_size: Annotated[
        int | None,
        typer.Option(min=16, max=1024, help="Of LIBERO's pictures, if its data was rendered anew."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a checkpoint in closed loop."""
    from thinkworld_policy.checkpoint.folders import locate_whole

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(
            "Every rank would run the same episodes: start eval without torchrun, and use --workers."
        )
    folder = locate_whole(checkpoint, future_head=False)

    from thinkworld_trainer.benchmark import benchmark_checkpoint
    from thinkworld_trainer.machine import MachineConfig, open_machine

    with open_machine(MachineConfig()) as machine:
        result = benchmark_checkpoint(
            folder,
            machine,
            env,
            tasks=tasks.replace(",", " ").split(),
            shifts=shift.replace(",", " ").split(),
            episodes=episodes,
            seed=seed,
            workers=workers,
            videos=videos,
            out=out,
            embodiment=embodiment,
            max_steps=max_steps,
            image_size=image_size,
        )
    for line in result.omissions():
        print(line, file=sys.stderr)
    if as_json:
        print(result.model_dump_json())
        return
    for name, scores in result.shifts.items():
        if list(result.shifts) != ["none"]:
            print(f"Shift: {name}")
        _print_scores(scores.model_dump())
        print()
    if len(result.shifts) > 1 or any(len(scores.suites) > 1 for scores in result.shifts.values()):
        print(result.table())


@app.command()
def report(
    run_dir: Annotated[str, typer.Argument(help="The --out folder of a finished run, or any checkpoint.")],
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Analyse on these datasets in place of the run's."),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="PATH", help="The page, or a folder for it.")] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Recompute the analyses that a run has stored.")
    ] = False,
) -> None:
    """Write one page with a run's results and the paper's analyses."""
    from thinkworld_trainer.report.command import report as write

    print(write(run_dir, data or (), out, again))


@app.command()
def push(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint's folder or a run folder.")],
    repo_id: Annotated[str, typer.Argument(help="The hub id, as owner/name.")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone download it.")] = False,
) -> None:
    """Upload a checkpoint to the Hugging Face hub, with a model card."""
    from thinkworld_policy.hub import push_to_hub

    print(push_to_hub(checkpoint, repo_id, private=not public))


def _print_scores(scores: dict) -> None:
    rows = scores["tasks"] | {"all": scores}
    width = max(map(len, rows))
    print(f"{'task':<{width}}  success  95% interval  episodes")
    for name, score in rows.items():
        low, high = score["interval"]
        print(
            f"{name:<{width}}  {score['success']:>7.0%}  {low:>4.0%} to {high:>4.0%}  {score['episodes']:>8}"
        )


def main() -> None:
    # typer names no class for all mistakes in a command line, which it would print in four lines.
    usage_error: Any = typer.BadParameter.__base__
    with as_command():
        try:
            sys.exit(app(sys.argv[1:] or ["--help"], prog_name="thinkworld", standalone_mode=False) or 0)
        except usage_error as error:
            message = error.format_message()
            command = error.ctx.command_path if error.ctx else "thinkworld"
            print(
                f"Error: {message}{'.' * (message[-1] not in '.?')} See `{command} --help`.", file=sys.stderr
            )
            sys.exit(2)
