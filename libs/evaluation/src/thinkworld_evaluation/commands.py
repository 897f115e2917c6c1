"""The subcommands `eval` and `report`, for a typer app. Each imports what it needs, so that `--help` is instant."""

import os
from pathlib import Path
from typing import Annotated

import typer

from thinkworld_episodes import InputError

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Data = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="A dataset's folder or hub id. Repeat it for several."),
]
Backbone = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="The class of a backbone from outside ThinkWorld.")
]


def evaluate(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint's folder or hub id.")],
    env: Annotated[
        str, typer.Option(metavar="NAME", help="metaworld, libero, libero-pro, or your own MODULE:NAME.")
    ],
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
        typer.Option(min=16, max=1024, help="Of LIBERO's images, if its data was rendered anew."),
    ] = None,
    execute_steps: Annotated[
        int | None, typer.Option(min=1, help="Steps of each chunk to execute. By default half.")
    ] = None,
    backbone: Backbone = None,
    as_json: AsJson = False,
) -> None:
    """Run a checkpoint in closed loop."""
    import thinkworld_evaluation as evaluation
    from thinkworld_policy.checkpoint.folders import locate_whole

    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(
            "Every rank would run the same episodes: start eval without torchrun, and use --workers."
        )
    folder = locate_whole(checkpoint, future_head=False)  # Refuses a wrong path before torch is imported.
    benchmark = evaluation.evaluate_closed_loop(
        folder,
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
        execute_steps=execute_steps,
        backbone=backbone,
    )
    evaluation.print_benchmark(benchmark, as_json)


def report(
    run_dir: Annotated[str, typer.Argument(help="The --out folder of a finished run, or any checkpoint.")],
    data: Data = None,
    out: Annotated[Path | None, typer.Option(metavar="PATH", help="The page, or a folder for it.")] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Recompute the analyses that a run has stored.")
    ] = False,
    backbone: Backbone = None,
) -> None:
    """Write one page with a run's results and the paper's analyses, on its own data or on --data."""
    import thinkworld_evaluation as evaluation

    print(evaluation.report(run_dir, data or (), out, again, backbone=backbone))
