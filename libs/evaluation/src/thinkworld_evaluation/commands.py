"""The subcommands `eval` and `report`, for a typer app. Each imports what it needs, so that `--help` is instant."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from thinkworld_episodes import InputError, SourceConfig

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Data = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="A dataset's folder or hub id. Repeat it for several."),
]
Backbone = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="The class of a backbone from outside ThinkWorld.")
]
Fps = Annotated[float | None, typer.Option(help="The rate of --data, if it states none or a wrong one.")]
Instruction = Annotated[str | None, typer.Option(metavar="TEXT", help="For frames of --data that have none.")]
Split = Annotated[str | None, typer.Option(metavar="NAME", help="An RLDS split, or a robomimic filter key.")]
Reader = Annotated[str | None, typer.Option(metavar="MODULE:NAME", help="The class of a reader of your own.")]


def source_configs(paths: Sequence[str] | None, **options: object) -> list[SourceConfig]:
    """Gives each dataset's settings, from the command's options that have the names of `SourceConfig`'s fields."""
    given = {name: value for name, value in options.items() if value is not None}
    if given and not paths:
        raise InputError(f"--{next(iter(given))} says how to read a dataset: name one with --data PATH.")
    try:
        return [SourceConfig.model_validate({"path": path, **given}) for path in paths or ()]
    except ValidationError as error:
        first = error.errors()[0]
        what = "A dataset's path" if first["loc"][0] == "path" else f"--{first['loc'][0]}"
        cause = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{what} is {first['input']!r} ({cause}): correct it.") from error


def training_configs(paths: Sequence[str] | None, **options: object) -> list[SourceConfig]:
    """As `source_configs`, except that videos and questions beside a robot's recordings get no options."""
    from thinkworld_episodes.hub import hub_dataset
    from thinkworld_episodes.opening import robots_among

    configs, plain = source_configs(paths, **options), source_configs(paths)
    for config in configs:
        hub_dataset(config.path)  # Refuses a wrong path before torch is imported.
    if len(configs) < 2 or configs == plain or not (robots := robots_among(plain)):
        return configs
    return [config if bare in robots else bare for config, bare in zip(configs, plain, strict=True)]


def evaluate(
    checkpoint: Annotated[str, typer.Argument(help="A checkpoint's folder, a run's folder or a hub id.")],
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Open loop: a dataset's folder or hub id. Repeat it for several."),
    ] = None,
    env: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Closed loop: metaworld, libero, libero-pro, or your own MODULE:NAME."
        ),
    ] = None,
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
    seed: Annotated[
        int,
        typer.Option(
            min=0, help="Of the scenes, of which none was recorded, or with --data of the policy's noise."
        ),
    ] = 0,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="For the plots of --data, or for the results and videos of --env, which resume there.",
        ),
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes, each with its own model.")] = None,
    videos: Annotated[
        int | None, typer.Option(metavar="PER_TASK", min=0, help="Episodes to film. By default 1 with --out.")
    ] = None,
    max_steps: Annotated[int | None, typer.Option(min=1, help="Replaces the benchmark's step cap.")] = None,
    max_chunks: Annotated[
        int | None, typer.Option(min=1, help="The most policy calls with --data. By default up to 4,096.")
    ] = None,
    embodiment: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_FILE",
            help="Which of the checkpoint's robots acts. With --data, also a preset or a file that describes it.",
        ),
    ] = None,
    image_size: Annotated[
        int | None,
        typer.Option(min=16, max=1024, help="Of LIBERO's images, if its data was rendered anew."),
    ] = None,
    execute_steps: Annotated[
        int | None, typer.Option(min=1, help="Steps of each chunk to execute. By default half.")
    ] = None,
    fps: Fps = None,
    instruction: Instruction = None,
    split: Split = None,
    reader: Reader = None,
    backbone: Backbone = None,
    as_json: AsJson = False,
) -> None:
    """Judge a checkpoint: on recorded episodes with --data, or in a simulator with --env."""
    import thinkworld_evaluation as evaluation
    from thinkworld_episodes.hub import hub_dataset
    from thinkworld_policy.checkpoint.folders import locate_whole

    if bool(data) == bool(env):
        raise InputError("Give either --data PATH, to replay recordings, or --env NAME, to run a simulator.")
    for_env = {"tasks": tasks, "shift": shift, "episodes": episodes, "workers": workers, "videos": videos}
    for_env |= {"max-steps": max_steps, "image-size": image_size}
    inapplicable: dict[str, object] = {**for_env} if data else {"max-chunks": max_chunks}
    if given := [name for name, value in inapplicable.items() if value not in (None, "")]:
        raise InputError(f"--{given[0]} has no effect with {'--data' if data else '--env'}: leave it out.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(
            "Every rank would run the same episodes: start eval without torchrun, and use --workers."
        )
    # A wrong path is refused before torch is imported.
    configs = source_configs(data, fps=fps, instruction=instruction, split=split, reader=reader)
    for config in configs:
        hub_dataset(config.path)
    folder = locate_whole(checkpoint, future_head=False)

    if not env:
        result = evaluation.evaluate_open_loop(
            checkpoint,
            configs,
            embodiment,
            out,
            max_chunks=max_chunks,
            execute_steps=execute_steps,
            seed=seed,
            backbone=backbone,
        )
        evaluation.print_open_loop(result, as_json)
        if out is None and not as_json:
            print("Add --out DIR for plots of the predicted and the recorded actions.")
        return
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
    fps: Fps = None,
    instruction: Instruction = None,
    split: Split = None,
    reader: Reader = None,
    backbone: Backbone = None,
) -> None:
    """Write one page with a run's verdicts, plots and analyses, on its own data or on --data."""
    import thinkworld_evaluation as evaluation

    configs = source_configs(data, fps=fps, instruction=instruction, split=split, reader=reader)
    print(evaluation.report(run_dir, configs, out, again, backbone=backbone))
