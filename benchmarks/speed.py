"""The CPU time of each command and public function, on a small input and on one ten times as large.

    python benchmarks/speed.py [--only commands|episodes|policy]

The data is generated: episodes of 40 frames from two 64-pixel cameras, 10 of them or 100. The model is the `tiny`
recipe's, with random weights. `ratio` is the least of limit over time, among the start-ups that have a limit.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np

import thinkworld_episodes as episodes
from thinkworld_policy.command import as_command

SCALES, FRAMES, BATCH = (1, 10), 40, 32
LIMITS = {"thinkworld --help": 0.3, "thinkworld-serve --help": 0.3, "inspect, first time": 2.0}
MIXTURE = episodes.MixtureConfig(history_frames=2, frame_cache_mb=500)
DINO = '{model_type="dinov2", hidden_size=32, num_hidden_layers=6, num_attention_heads=2}'
rows: dict[str, list[float]] = {}


def clock() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(name, call, repeats=1):
    """Adds the least of the repeats to the row."""
    seconds = []
    for _ in range(repeats):
        start, result = clock(), call()
        seconds.append(clock() - start)
    rows.setdefault(name, []).append(min(seconds))
    return result


def write(folder, count):
    rng = np.random.default_rng(count)
    names = {"state_names": "xyzg", "action_names": "xyzg", "pose_names": "xyzijkw"}
    with episodes.LeRobotWriter(
        folder, fps=20, robot_type="metaworld", cameras=["main", "wrist"], **names
    ) as out:
        for _ in range(count):
            scene = rng.integers(0, 256, (8, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
            frames = np.stack([np.roll(scene, step, axis=1) for step in range(FRAMES)])
            way = np.cumsum(rng.normal(0, 0.01, (FRAMES, 4)), axis=0)
            pose = np.c_[way[:, :3], np.tile((0, 0, 0, 1), (FRAMES, 1))]
            pictures = {"main": frames, "wrist": frames[:, ::-1]}
            out.add_episode(images=pictures, state=way, actions=-way, pose=pose, task="reach the marker")


def time_episodes(data, scale):
    source = timed("open_source, first time", partial(episodes.open_source, data))
    timed("open_source, again", partial(episodes.open_source, data), 3)
    timed("inspect_source, again", partial(episodes.inspect_source, data), 3)
    timed("training_statistics", partial(episodes.training_statistics, [source], MIXTURE))
    timed("wrist_paths, all", lambda: list(episodes.wrist_paths([source], MIXTURE, count=10**6, seed=0)))
    timed("contact_sheet", partial(episodes.contact_sheet, source, data.with_suffix(".png")), 2)
    mixture = timed("Mixture", partial(episodes.Mixture, [source], MIXTURE, seed=0, needs={"actions"}), 3)
    for name, repeats in {"decoded": 1, "from the frame cache": 5}.items():
        timed(
            f"Mixture[i], 32 or 320 samples {name}",
            lambda: [mixture[i] for i in range(BATCH * scale)],
            repeats,
        )
    times = np.arange(10_000 * scale) / 30
    timed(
        "history_indices, 10,000 or 100,000 frames",
        partial(episodes.history_indices, times, times[-1], 2, 16),
        3,
    )


def time_policy(data, scale):
    from motion_tokenizer import MotionTokenizer
    from thinkworld_policy import Policy, build_model, collate, load_model, save_model
    from thinkworld_trainer import load_recipe

    source, motions = episodes.open_source(data), MotionTokenizer.default()
    facts = (
        motions,
        {"metaworld": source.embodiment},
        episodes.training_statistics([source], MIXTURE),
        ["reach"],
    )
    sizes = [f"model.backbone.layers={3 * scale}", f"model.expert.blocks={3 * scale}"]
    offline = [f"model.target.random_init={DINO}", f"model.backbone.vision.random_init={DINO}"]
    tiny, deep = (load_recipe("tiny", overrides=[*offline, *more]) for more in ([], sizes))
    model = build_model(tiny.model, *facts).eval()
    model.manifest = model.manifest.model_copy(update={"acts_for": ("metaworld",)})
    save_model(model, first := data.with_suffix(".first"))
    policy = Policy.from_pretrained(first, device="cpu")

    built = timed("build_model, 3 or 30 layers", partial(build_model, deep.model, *facts))
    timed("save_model", partial(save_model, built, folder := data.with_suffix(".model")))
    timed("load_model", partial(load_model, folder), 2)

    mixture = episodes.Mixture([source], MIXTURE, seed=0, needs={"wrists"})
    samples = [mixture[i] for i in range(BATCH * scale + 1)]
    example = partial(model.processor.example, augmentation=tiny.augmentation)
    example(samples.pop(), 0)
    for name, repeats in {"32 or 320 new samples": 1, "the same again": 5}.items():
        examples = timed(
            f"Processor.example, {name}", lambda: list(map(example, samples, range(len(samples)))), repeats
        )
    timed("collate", partial(collate, examples, 32), 3)
    seen = source.sample(0, 0).observation
    side = 64 if scale == 1 else 202
    view = episodes.Observation(
        dict.fromkeys(seen.images, np.zeros((side, side, 3), np.uint8)), "reach", seen.state
    )
    timed("Policy.infer, images of 64 or 202 pixels", partial(policy.infer, view), 10)
    policy.reset()
    timed("Policy.infer_batch, 1 or 10 episodes", partial(policy.infer_batch, [seen] * scale), 5)


def time_commands(data, scale):
    def run(name, words, status=0, repeats=1):
        program, *arguments = words.split()
        command = [shutil.which(program, path=Path(sys.executable).parent), *arguments]
        done = timed(name, partial(subprocess.run, command, cwd=data.parent, capture_output=True), repeats)
        if done.returncode != status:
            sys.exit(f"{words} ended with {done.returncode}: {done.stderr.decode()}")

    for name in "inspect, first time", "inspect, again":
        run(name, f"thinkworld inspect {data.name}")
    out = f"run{scale}"
    run("train smoke", f"thinkworld train smoke --data {data.name} --out {out} --set simulation.episodes=0")
    run("train smoke --dry-run", f"thinkworld train smoke --data {data.name} --dry-run")
    options = f"--env metaworld --tasks reach --episodes {scale} --max-steps 8 --workers 1"
    run("eval, 1 or 10 episodes of 8 steps", f"thinkworld eval {out} {options}")
    if scale == 1:
        for words in "thinkworld --help", "thinkworld-serve --help":
            run(words, words, repeats=3)
        run("train, a wrong path", "thinkworld train tiny --data absent", 1)
        run("train, a misspelt key", "thinkworld train tiny --set sed=1", 1)
        run("eval, a wrong path", "thinkworld eval absent --env metaworld", 1)
        run("thinkworld-serve, a wrong path", "thinkworld-serve absent", 1)


def main() -> None:
    parts = {"commands": time_commands, "episodes": time_episodes, "policy": time_policy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--toy", action="store_true", help="the small input alone, and no commands")
    options = parser.parse_args()
    chosen = options.only or (["episodes", "policy"] if options.toy else parts)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["THINKWORLD_CACHE"] = f"{folder}/cache"
        write(Path(folder, "imports"), 1)
        episodes.inspect_source(Path(folder, "imports"))
        for scale in SCALES[:1] if options.toy else SCALES:
            data = Path(folder, f"data{scale}")
            timed("LeRobotWriter", partial(write, data, 10 * scale))
            for name in chosen:
                os.environ["THINKWORLD_CACHE"] = f"{folder}/cache-{name}"
                parts[name](data, scale)
    print(f"{'CPU milliseconds':52}{'small':>10}{'ten times':>11}")
    for name, seconds in rows.items():
        print(f"{name:52}" + " ".join(f"{1000 * part:10,.{int(part < 0.1)}f}" for part in seconds))
    ratio = min((limit / rows[name][0] for name, limit in LIMITS.items() if name in rows), default=None)
    print(json.dumps({"ratio": ratio, "seconds": rows}))


if __name__ == "__main__":
    with as_command():
        main()
