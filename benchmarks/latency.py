"""One policy call, from raw pixels to actions, beside the stock path in the same precision.

    pip install --no-deps --ignore-requires-python --target PEER lerobot==0.7.1
    python benchmarks/latency.py --peer PEER

The paper's input is three 480 x 640 cameras and 16 history frames; the other is one camera and no history. The
weights are random, every call has new frames, and our last call in each row has a longer instruction. A robot
leaves the policy idle for half a second between calls. `ratio` is for that loop, the paper's input and ten steps
on both sides. Every row's actions are checked against the training code's in FP32, and so are our last layer's
values (`kv_error`), since an expert with random weights hardly depends on them.
"""

import argparse
import copy
import gc
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from expert import import_peer
from latency_peer import Stock
from paper_model import arguments, clock, describe, paper_model, sample, smaller_parts, write_backbone
from torch import Tensor

from action_expert import ActionExpert
from thinkworld_episodes import Embodiment, Observation
from thinkworld_policy import Policy, ThinkWorld
from thinkworld_policy.inference.weights import for_inference
from thinkworld_policy.processing.batch import collate_prompts, to_device

IDLE = 0.5
"""Seconds that a robot takes to execute half a chunk."""
STEPS = 10, 2, 1
ROWS = "ratio", "distilled", "one-camera", "8-bit", "eager"
LOOPS = {"ratio": "", "ratio_back_to_back": ", back to back", "ratio_prefetch_over": ", prefetch over"}
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.05, "int8": 0.25, "fp8": 0.25}
NEW_INSTRUCTION = "put every block in the bowl of its own colour, and then stack the bowls by the sink"


@dataclass
class Input:
    """An episode of one robot. The calls after the first `frames` have a full history."""

    name: str
    embodiment: Embodiment
    frames: int
    stream: list[Observation]
    expected: dict[tuple[int, int], np.ndarray]
    """The reference actions, by call and number of steps."""
    values: Tensor | None = None
    """The reference values of the last layer, `[tokens, kv_width]`, in the last call but one."""

    def with_history(self, call: int) -> Observation:
        earlier = self.stream[max(0, call - self.frames) : call]
        return replace(self.stream[call], history=tuple(o.images["top"] for o in earlier))


def noise(call: int) -> np.ndarray:
    return np.random.default_rng(call).standard_normal((30, 32), dtype=np.float32)


def with_steps(expert: ActionExpert, steps: int) -> ActionExpert:
    """A copy that samples in `steps`. A new student equals that many Euler steps, and costs what a trained one does."""
    expert = copy.deepcopy(expert)
    if steps < expert.config.euler_steps:
        expert.add_student(steps)
    return expert


@torch.no_grad()
def make_input(model: ThinkWorld, name: str, robot: str, frames: int, calls: int) -> Input:
    rng, count = np.random.default_rng(0), frames + calls + 2
    stream = [replace(sample(robot, 0, rng).observation, time=i * IDLE) for i in range(count)]
    stream[-1] = replace(stream[-1], instruction=NEW_INSTRUCTION)
    case = Input(name, model.manifest.embodiments[robot], frames, stream, {})
    channels = len(case.embodiment.action_names)
    mask = (torch.arange(32, device=model.device) < channels).expand(1, 30, 32)
    experts = {steps: with_steps(model.expert, steps) for steps in STEPS}
    # A GPU also plays the start of the episode, whose short histories are padded.
    for call in {0, min(3, frames), count - 2, count - 1} if model.device.type == "cuda" else {count - 2}:
        prompt = model.processor.prompt(case.with_history(call), case.embodiment)
        prompts = collate_prompts([prompt], [[image.pixels() for image in prompt.images]])
        cache = model.prefill(to_device(prompts, model.device))
        if call == count - 2:
            case.values = cache.values[-1][0]
        start = torch.from_numpy(noise(call))[None].to(model.device)
        for steps, expert in experts.items():
            actions = expert.sample(cache.keys, cache.values, start, mask)
            case.expected[call, steps] = actions[0, :, :channels].clamp(-1, 1).cpu().numpy()
    return case


class Table:
    """Prints each row as soon as it is known, and goes on after a failure."""

    def __init__(self, seconds: float) -> None:
        self.rows: dict[str, dict[str, float]] = {}
        self.failures: list[str] = []
        self._began, self.seconds = time.monotonic(), seconds

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._began:3.0f} s] {text}", flush=True)

    def add(self, name: str, seconds: list[float], error: float, tolerance: float, **more: float) -> None:
        p50, p95, slowest = 1000 * np.percentile(seconds, [50, 95, 100])
        self.rows[name] = row = {"p50_ms": p50, "p95_ms": p95, "max_ms": slowest, "error": error, **more}
        self.say(f"{name:58}" + " ".join(f"{key} {value:<7.4g}" for key, value in row.items()))
        self.check(error <= tolerance, f"{name}: the error is over {tolerance}")

    def check(self, holds: bool, failure: str) -> None:
        if not holds:
            self.failures.append(failure)
            self.say(f"FAILED: {failure}")

    def attempt(self, name: str, work: Callable[..., None], *arguments: object) -> None:
        if time.monotonic() - self._began > self.seconds:
            self.say(f"Skipped for lack of time: {name}")
            return
        try:
            work(*arguments)
        except Exception:
            print(traceback.format_exc(limit=-8)[-2000:], flush=True)
            self.check(False, name)


def largest_error(case: Input, steps: int, found: dict[int, np.ndarray]) -> float:
    pairs = [(found[call], case.expected[call, steps]) for call in found if (call, steps) in case.expected]
    return float(np.max([np.linalg.norm(ours - true) / np.linalg.norm(true) for ours, true in pairs]))


class Bench:
    def __init__(self, options: argparse.Namespace, model: ThinkWorld, table: Table) -> None:
        self.model, self.table, self.device, self.dtype = model, table, options.device, options.dtype
        self.gpu = self.device.type == "cuda"
        self._values: dict[int, Tensor] = {}
        """The last values that the expert was given, by their length. A CUDA graph refills those of its capture."""
        self._kv_error = self._other_bytes = 0.0

    def deploy(self, precision: str) -> ThinkWorld:
        """A copy of the model as `Policy.from_pretrained` would prepare it, but for its expert."""
        gc.collect()
        model, self._other_bytes = self.model, torch.cuda.memory_allocated()
        shared = {id(part): part for part in (model.processor, model._tokenizers)}
        return for_inference(copy.deepcopy(model, shared), self.device, getattr(torch, self.dtype), precision)

    def policy(self, model: ThinkWorld, case: Input, steps: int, eager: bool = False) -> Policy:
        """Gives a deployed model an expert and a length of history, and warms its policy up."""
        model.expert = with_steps(self.model.expert, steps).for_inference().to(getattr(torch, self.dtype))
        prompt = model.manifest.prompt.model_copy(update={"history_frames": case.frames})
        model.manifest = model.manifest.model_copy(update={"prompt": prompt})
        sample_actions, self._values = model.expert.sample, {}

        def watched(keys: list[Tensor], values: list[Tensor], *rest: Tensor, **named: object) -> Tensor:
            self._values[values[-1].shape[1]] = values[-1][0]
            return sample_actions(keys, values, *rest, **named)

        model.expert.sample = watched
        policy = Policy(model, case.embodiment.name, graphs=not eager, compiled=True, prefetch=True)
        gc.collect()
        if self.gpu:
            torch.cuda.reset_peak_memory_stats()
            start = clock(self.device)
            policy.warm_up(case.stream[0])
            self.table.say(f"{policy.path}: warming up took {clock(self.device) - start:.0f} s")
        return policy

    def ours(self, model: ThinkWorld, case: Input, steps: int, precision: str, eager: bool = False) -> None:
        name = f"{case.name}, {steps} steps, ours, {precision}" + (", eager" if eager else "")
        policy = self.policy(model, case, steps, eager)
        found, seconds, background = self.play(policy.fork(), case, idle=self.gpu and not eager)
        error, tolerance = largest_error(case, steps, found), TOLERANCE[precision]
        if not self.gpu:
            # CPU seconds add up, so one run gives every loop: a call waits for what the idle time leaves undone.
            if case.frames:
                self.table.add(f"{name}, prefetch over", seconds, error, tolerance)
                self.table.add(f"{name}, back to back", list(np.add(seconds, background)), error, tolerance)
            seconds = [call + max(0, rest - IDLE) for call, rest in zip(seconds, background, strict=True)]
        more = {"kv_error": self._kv_error}
        if self.gpu:
            more["gib"] = (torch.cuda.max_memory_allocated() - self._other_bytes) / 2**30
        self.table.add(name, seconds, error, tolerance, **more)
        self.table.check(self._kv_error <= 2 * tolerance, f"{name}: the KV cache is wrong")
        if self.gpu and not eager:
            again, seconds, _ = self.play(policy.fork(), case, idle=False)
            self.table.add(f"{name}, back to back", seconds, largest_error(case, steps, again), tolerance)
            self.table.check(
                all(np.array_equal(found[i], again[i]) for i in again), f"{name}: timing matters"
            )
            self.check_unprefetched(policy, case, found, name)
            self.phases(policy, case)

    def play(
        self, policy: Policy, case: Input, *, idle: bool
    ) -> tuple[dict[int, np.ndarray], list[float], list[float]]:
        """Plays the episode. Gives each call's actions, each timed call's seconds, and those of its prefetch."""
        episode = policy._new_episode()
        policy._episodes, found, seconds, background = [episode], {}, [], []
        for call, observation in enumerate(case.stream):
            timed = call > case.frames
            if not self.gpu and call < case.frames - 1:  # A CPU would take minutes to get to a full history.
                episode.history.remember(observation)
                continue
            start = time.process_time()
            if idle and timed:
                time.sleep(IDLE)
            elif not self.gpu and episode.pending:
                episode.pending.result()
            waited, episode.rng = time.process_time() - start, np.random.default_rng(call)
            # A call ends by waiting for its actions. Waiting for the device again would add the next prefetch.
            now = time.perf_counter if self.gpu else time.thread_time
            start, begun = now(), time.process_time()
            found[call] = policy.infer(observation)
            own = now() - start
            if call == len(case.stream) - 2:
                tokens, room = len(case.values), policy._actor._room
                values = self._values[room.history + room.current if room else tokens][:tokens]
                self._kv_error = float((values - case.values).norm() / case.values.norm())
            if timed:
                seconds.append(own)
                background.append(waited + time.process_time() - begun - own)
        if episode.pending:
            episode.pending.result()
        return found, seconds, background

    def check_unprefetched(
        self, policy: Policy, case: Input, found: dict[int, np.ndarray], name: str
    ) -> None:
        call, fresh = len(case.stream) - 1, policy.fork(history=False)
        fresh.seed = call
        same = np.array_equal(fresh.infer(case.with_history(call)), found[call])
        self.table.check(same, f"{name}: prefetching changes the actions")

    def phases(self, policy: Policy, case: Input) -> None:
        """Waits for the device after each phase, so their sum is more than a call, in which they overlap."""
        spent: dict[str, list[float]] = {}

        @contextmanager
        def timed(owner: object, method: str, label: Callable[..., str]) -> Iterator[None]:
            function = getattr(owner, method)

            def wrapper(*arguments: object) -> object:
                start, result = clock(self.device), function(*arguments)
                spent.setdefault(label(*arguments), []).append(clock(self.device) - start)
                return result

            with patch.object(owner, method, wrapper):
                yield

        policy, actor = policy.fork(), policy._actor
        with (
            timed(policy, "_checked", lambda *_: "checks"),
            timed(
                actor, "encode_images", lambda images: "views" if len(images[0].frames) == 1 else "(new pair)"
            ),
            timed(actor, "prefill_history", lambda *_: "(history)"),
            timed(actor, "sample_after" if case.frames else "sample", lambda *_: "decoder and expert"),
            timed(policy, "infer", lambda *_: "whole call"),
        ):
            for observation in case.stream:
                policy.infer(observation)
                if pending := policy._episodes[0].pending:
                    pending.result()
        self.table.say("    ms: " + ", ".join(f"{k} {1000 * np.median(v):.2f}" for k, v in spent.items()))

    def kernels(self, model: ThinkWorld, case: Input) -> None:
        policy, name = self.policy(model, case, 2), f"{case.name}, 2 steps"
        for observation in case.stream[:-1]:
            policy.infer(observation)
        time.sleep(IDLE)
        policy._keeps_history = False  # So that no prefetch follows into the profile.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            policy.infer(case.stream[-1])
        events = sorted(profiler.key_averages(), key=lambda event: -event.self_device_time_total)
        self.table.say(f"{name}: {sum(e.self_device_time_total for e in events) / 1000:.2f} ms in kernels")
        for event in events[:24]:
            print(
                f"{event.self_device_time_total / 1000:6.2f} ms {event.count:4} x {event.key[:80]}",
                flush=True,
            )

    def stock(self, stock: Stock, case: Input, steps: int, how: str) -> None:
        """It has nothing to do between calls. It keeps one instruction, since a new length would stall it."""
        found, seconds = {}, []
        for call in range(case.frames, len(case.stream) - 1):
            observation = case.with_history(call)
            text, start = stock.text(observation, case.embodiment), clock(self.device)
            found[call] = stock(observation, text, noise(call), steps)
            seconds.append(clock(self.device) - start)
        name = f"{case.name}, {steps} steps, stock, {self.dtype}, {how}"
        self.table.add(name, seconds[1:], largest_error(case, steps, found), TOLERANCE[self.dtype])


def parse() -> argparse.Namespace:
    parser = arguments(__doc__, shrink=2)
    parser.add_argument("--peer", type=Path, help="a folder that holds the lerobot package")
    parser.add_argument(
        "--calls", type=int, help="timed in each row, and one more in ours: 12 on a GPU, 2 on a CPU"
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="beside those of the ratio")
    parser.add_argument("--seconds", type=float, default=np.inf, help="begin no row after this long")
    parser.add_argument("--profile", action="store_true", help="on a GPU, list a call's slowest kernels")
    options = parser.parse_args()
    options.calls = options.calls or (12 if options.device.type == "cuda" else 2)
    if options.toy:
        options.calls = 1
    return options


def main() -> None:
    options = parse()
    device, dtype, gpu = options.device, options.dtype, options.device.type == "cuda"
    table = Table(options.seconds)
    table.say(f"{describe(device)}, {dtype}, widths and depths divided by {options.shrink}")
    torch._dynamo.config.recompile_limit = 64  # One process compiles what several deployments would.
    parts = smaller_parts(options.shrink) | {"future": {"layers": 1}}
    if options.toy:
        parts["prompt"] = {"image_pixels": 16_384, "history_pixels": 8192}
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_backbone(options.backbone, Path(scratch), options.shrink)
        model = paper_model(folder, device, **parts).requires_grad_(False)
        model._head = None
        model.manifest = model.manifest.model_copy(update={"acts_for": ("yam", "robocoin_head")})
        paper = make_input(model, "paper", "yam", 4 if options.toy else 16, options.calls)
        cases = [(paper, 10)]
        if "distilled" in options.rows:
            cases += [(paper, 2), (paper, 1)] if gpu else [(paper, 2)]
        if "one-camera" in options.rows:
            single = make_input(model, "one camera", "robocoin_head", 0, options.calls)
            cases += [(single, steps) for _, steps in cases]

        bench = Bench(options, model, table)
        deployed = bench.deploy("auto")
        for case, steps in cases:
            table.attempt(f"{case.name}, {steps} steps", bench.ours, deployed, case, steps, dtype)
        if gpu and "eager" in options.rows:
            table.attempt("eager", bench.ours, deployed, paper, 10, dtype, True)

        def stock_rows(how: str) -> None:
            stock = Stock(model, folder, import_peer(options.peer), getattr(torch, dtype))
            if how == "compiled":
                stock.compile()
            for case, steps in cases:
                if steps == 10 or (steps == 2 and gpu):
                    table.attempt(f"stock, {how}, {case.name}", bench.stock, stock, case, steps, how)

        def eight_bits(precision: str) -> None:
            bench.ours(bench.deploy(precision), paper, 2, precision)

        if options.peer:
            table.attempt("stock", stock_rows, "eager")
        if "8-bit" in options.rows and find_spec("torchao"):
            table.attempt("8 bits", eight_bits, "fp8" if gpu else "int8")
        if gpu and options.peer:
            table.attempt("stock, compiled", stock_rows, "compiled")
        if gpu and options.profile:
            table.seconds = np.inf
            table.attempt("profile", bench.kernels, deployed, paper)

    p50 = {name: round(row["p50_ms"], 1) for name, row in table.rows.items()}
    stock = min((ms for name, ms in p50.items() if name.startswith("paper, 10 steps, stock")), default=None)
    ratios = {}
    for key, loop in LOOPS.items():
        ours = p50.get(f"paper, 10 steps, ours, {dtype}{loop}")
        ratios[key] = stock / ours if stock and ours else None
    print(json.dumps({**ratios, "failures": table.failures, "p50_ms": p50}))
    sys.exit(1 if table.failures else 0)


if __name__ == "__main__":
    main()
