"""The `thinkworld-serve` command."""

import argparse
import logging
import signal
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, NoReturn

from pydantic import ValidationError

from thinkworld_episodes import InputError
from thinkworld_episodes.plugins import resolve
from thinkworld_policy.checkpoint.folders import locate_whole
from thinkworld_policy.command import as_command
from thinkworld_policy.serving.config import TOKEN_VARIABLE, ServerConfig

if TYPE_CHECKING:
    from thinkworld_policy.serving.listener import Listener

_NEEDS = {"openpi": ("server", ("msgpack", "websockets")), "vla-eval": ("vla-eval", ("vla_eval",))}
"""Each protocol's extra, and the modules that it installs."""
_log = logging.getLogger(__name__)


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _pair(text: str) -> tuple[str, str]:
    key, equals, camera = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write {text!r} as KEY=CAMERA")
    return key.strip(), camera.strip()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. See `{self.prog} --help`.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="thinkworld-serve", description="Serve a ThinkWorld checkpoint.")
    parser.set_defaults(**ServerConfig().model_dump(exclude={"cameras"}))
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint's folder, a run folder or a hub id")
    add("--protocol", choices=list(_NEEDS), default="openpi", help="default: %(default)s")
    add = parser.add_argument_group("policy").add_argument
    add("--embodiment", metavar="NAME", help="which robot, if the checkpoint acts for several")
    add("--device", help="by default a GPU, if there is one")
    add("--precision", choices=["auto", "bf16", "fp32", "int8", "fp8"], default="auto")
    add("--eager", action="store_true", help="no compilation and no CUDA graphs")
    add("--seed", type=int, default=0, metavar="N", help="of each episode's noise")
    add("--backbone", metavar="MODULE:NAME", help="the class of a checkpoint's VLM, if it is not one of ours")
    add("--allow-stale-expert", action="store_true", help="serve a checkpoint that still needs post-training")
    add = parser.add_argument_group("access").add_argument
    add("--host", help="default: %(default)s; any address but loopback needs a token")
    add("--port", type=int, metavar="N", help="default: %(default)s; 0 takes a free one")
    add("--token-file", metavar="FILE", help=f"by default the token is ${TOKEN_VARIABLE}")
    add("--max-connections", type=int, metavar="N", help="default: %(default)s")
    add("--max-message-mib", type=int, metavar="N", help="default: %(default)s")
    add = parser.add_argument_group("clients that name things differently").add_argument
    add("--camera", type=_pair, action="append", default=[], metavar="KEY=CAMERA", help="KEY= drops an image")
    add("--state-keys", type=_names, metavar="A,B", help="keys whose values, joined, are the state")
    add("--state-order", type=_names, metavar="A,B", help="the state's channels as clients send them")
    add("--action-order", type=_names, metavar="A,B", help="the action's channels as clients want them")
    add("--prompt", metavar="TEXT", help="the instruction for requests that bring none")
    add = parser.add_argument_group("clients that send no time").add_argument
    add("--steps-per-call", type=int, metavar="N", help="actions executed per call; default: half a chunk")
    add("--idle-reset", type=float, help=argparse.SUPPRESS)
    return parser


def start(arguments: Sequence[str] | None = None) -> "Listener":
    """Loads the checkpoint and starts the server that these command-line arguments describe."""
    options = _parser().parse_args(arguments)
    fields = {name: value for name, value in vars(options).items() if name in ServerConfig.model_fields}
    try:
        config = ServerConfig(**fields, cameras=dict(options.camera))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"--{str(problem['loc'][0]).replace('_', '-')}: {problem['msg']}.") from error
    if options.seed < 0:
        raise InputError("--seed must be 0 or more.")
    if options.idle_reset is not None:
        _log.warning("--idle-reset has no effect: a client that sends no reset always gets no history.")
    # Loading can take minutes, so everything that can fail without it fails first.
    config.token()
    extra, modules = _NEEDS[options.protocol]
    if not all(map(find_spec, modules)):
        raise OSError(
            f"This needs {' and '.join(modules)}: install thinkworld-policy with its {extra} extra."
        )
    folder = locate_whole(options.checkpoint, future_head=False)
    backbone = resolve(options.backbone) if options.backbone else None

    from thinkworld_policy.checkpoint.storage import load_manifest
    from thinkworld_policy.inference.runtime import Policy

    manifest = load_manifest(folder)
    config.check_checkpoint(manifest, manifest.robot(options.embodiment))
    policy = Policy.from_pretrained(
        folder,
        options.embodiment,
        device=options.device,
        precision=options.precision,
        seed=options.seed,
        eager=options.eager,
        backbone=backbone,
    )
    if options.protocol == "vla-eval":
        from thinkworld_policy.serving.harness import ThinkWorldServer

        listener = ThinkWorldServer(policy, config).listen()
    else:
        from thinkworld_policy.serving.server import serve

        listener = serve(policy, config)
    embodiment = policy.embodiment
    print(
        f"Robot:   {embodiment.name}, {embodiment.setup} ({policy.path})\n"
        f"Cameras: {', '.join(embodiment.cameras)}\n"
        f"State:   {', '.join(config.state_order or embodiment.state_names) or 'none'}\n"
        f"Actions: {', '.join(config.action_order or embodiment.action_names)}"
        f" ({embodiment.control} control, {embodiment.steps} steps at {embodiment.fps:g} Hz)\n"
        f"Serving {options.protocol}'s protocol on {listener.url}",
        flush=True,
    )
    return listener


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs `thinkworld-serve` until Ctrl-C or SIGTERM."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger(__package__).setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with as_command(), suppress(KeyboardInterrupt), start(arguments) as listener:
        listener.wait()
