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
from thinkworld_policy.checkpoint.folders import locate_whole
from thinkworld_policy.command import as_command
from thinkworld_policy.serving.config import TOKEN_VARIABLE, ServerConfig

if TYPE_CHECKING:
    from thinkworld_policy.serving.listener import Listener

_NEEDS = {"openpi": ("server", ("msgpack", "websockets")), "vla-eval": ("vla-eval", ("vla_eval",))}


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
    add("--precision", choices=["auto", "bf16", "fp32"], default="auto")
    add("--eager", action="store_true", help="no compilation and no CUDA graphs")
    add("--seed", type=int, default=0, metavar="N", help="of each episode's noise")
    add = parser.add_argument_group("access").add_argument
    add("--host", help="default: %(default)s; any address but loopback needs a token")
    add("--port", type=int, metavar="N", help="default: %(default)s; 0 takes a free one")
    add("--token-file", metavar="FILE", help=f"by default the token is ${TOKEN_VARIABLE}")
    add("--max-connections", type=int, metavar="N", help="default: %(default)s")
    add("--max-message-mib", type=int, metavar="N", help="default: %(default)s")
    add = parser.add_argument_group("clients that name things differently").add_argument
    add(
        "--camera", type=_pair, action="append", default=[], metavar="KEY=CAMERA", help="KEY= drops a picture"
    )
    add("--state-keys", type=_names, metavar="A,B", help="keys whose values, joined, are the state")
    add("--state-order", type=_names, metavar="A,B", help="the state's channels as clients send them")
    add("--action-order", type=_names, metavar="A,B", help="the action's channels as clients want them")
    add("--prompt", metavar="TEXT", help="the instruction for requests that bring none")
    add = parser.add_argument_group("clients that send no reset or no time").add_argument
    add("--idle-reset", type=float, metavar="SECONDS", help="default: %(default)s; 0 keeps no history")
    add("--steps-per-call", type=int, metavar="N", help="actions executed per call; default: half a chunk")
    return parser


def start(arguments: Sequence[str] | None = None) -> "Listener":
    options = _parser().parse_args(arguments)
    fields = {name: value for name, value in vars(options).items() if name in ServerConfig.model_fields}
    try:
        config = ServerConfig(**fields, cameras=dict(options.camera))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"--{str(problem['loc'][0]).replace('_', '-')}: {problem['msg']}.") from error
    if options.seed < 0:
        raise InputError("--seed must be 0 or more.")
    if options.protocol == "vla-eval" and config.idle_reset != ServerConfig().idle_reset:
        raise InputError("vla-eval marks its own episodes: leave out --idle-reset.")
    # Loading can take minutes, so everything that can fail without it fails first.
    config.token()
    extra, modules = _NEEDS[options.protocol]
    if not all(map(find_spec, modules)):
        raise OSError(
            f"This needs {' and '.join(modules)}: install thinkworld-policy with its {extra} extra."
        )
    folder = locate_whole(options.checkpoint, future_head=False)

    from thinkworld_policy.inference.runtime import Policy

    policy = Policy.from_pretrained(
        folder,
        options.embodiment,
        device=options.device,
        precision=options.precision,
        seed=options.seed,
        eager=options.eager,
    )
    if options.protocol == "vla-eval":
        from thinkworld_policy.serving.harness import ThinkWorldServer

        listener = ThinkWorldServer(policy, config).listen()
    else:
        from thinkworld_policy.serving.server import serve

        listener = serve(policy, config)
    body = policy.embodiment
    print(
        f"Robot:   {body.name}, {body.setup} ({policy.path})\n"
        f"Cameras: {', '.join(body.cameras)}\n"
        f"State:   {', '.join(config.state_order or body.state_names) or 'none'}\n"
        f"Actions: {', '.join(config.action_order or body.action_names)}"
        f" ({body.control} control, {body.steps} steps at {body.fps:g} Hz)\n"
        f"Serving {options.protocol}'s protocol on {listener.url}",
        flush=True,
    )
    return listener


def main(arguments: Sequence[str] | None = None) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger(__package__).setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with as_command(), suppress(KeyboardInterrupt), start(arguments) as listener:
        listener.wait()
