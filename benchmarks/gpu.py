"""Every check that needs a GPU, in under ten minutes on an H100.

    python benchmarks/gpu.py [--peer PEER] [--only sft transformers stages latency expert]

sft            VLM SFT at full size, compiled: utilisation, a check against the plain path, waits, and a profile.
transformers   The same step without the future head, beside stock transformers.
stages         The other stages at full size, not compiled, with the micro-batches that they choose.
latency        A policy call, beside the stock path if there is a PEER: see latency.py.
expert         The action expert beside LeRobot's. It is left out without a PEER.

Each part has its own process and time limit, so one that fails does not lose the others.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

# Each part's seconds, script and arguments.
PARTS = {
    "sft": (130, "full_size.py --stages vlm_sft --batch 128 --set machine.compile=true --inspect"),
    "transformers": (130, "sft.py --compile"),
    "stages": (90, "full_size.py --stages rl action_sft post_train finetune --steps 1 --warm-up 1"),
    "latency": (185, "latency.py --seconds 130"),
    "expert": (60, "expert.py --device cuda"),
}


def run(command: list[str], seconds: float) -> str:
    """Returns how it ended. Its loader and compiler processes end with it."""
    with subprocess.Popen([sys.executable, "-u", *command], start_new_session=True) as process:
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--backbone", default="Qwen/Qwen3-VL-2B-Instruct", help="for its config and tokenizer"
    )
    parser.add_argument("--peer", help="a folder that holds the lerobot package")
    parser.add_argument(
        "--patience", type=float, default=1, help="multiplies the time limits, for a slower GPU"
    )
    parser.add_argument("--toy", action="store_true", help="one tiny part on a CPU, to check that this runs")
    options = parser.parse_args()
    outcomes = {}
    for name in ["sft"] if options.toy else options.only:
        if name == "expert" and not options.peer:
            continue
        seconds, words = PARTS[name]
        script, *arguments = words.split()
        if name != "expert":
            arguments += ["--backbone", options.backbone]
        if name in ("latency", "expert") and options.peer:
            arguments += ["--peer", options.peer]
        if options.toy:
            arguments += ["--toy", "--set", "machine.compile=false"]
        print(f"\n== {name}: {script} {' '.join(arguments)}", flush=True)
        start = time.monotonic()
        outcomes[name] = run([str(Path(__file__).with_name(script)), *arguments], seconds * options.patience)
        print(f"== {name} {outcomes[name]} after {time.monotonic() - start:.0f} s", flush=True)
    if set(outcomes.values()) - {"passed"}:
        sys.exit(str(outcomes))


if __name__ == "__main__":
    main()
