"""Copy a script to edit it, and check that your edit resumes exactly."""

import argparse
from pathlib import Path

from byolkit.cli import check_resume, copying
from byolkit.core.errors import plain_errors


def main() -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(prog="byolkit", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "Write a script and its configs into the current folder. Nothing is overwritten."
    copy = commands.add_parser("copy", help=summary, description=summary)
    copy.add_argument("name", help=f"One of {', '.join(copying.bundled_scripts())}.")

    summary = (
        "Run a few steps of a training script on the CPU, once whole and once split by a kill, and "
        "compare the weights and the logs. The exit status is 0 if they are equal, and 1 if not."
    )
    check = commands.add_parser("check-resume", help=summary, description=summary)
    check.add_argument(
        "--steps",
        type=int,
        default=check_resume.DEFAULT_STEPS,
        help="The number of steps. Give it before the script. Default: %(default)s.",
    )
    check.add_argument("script", type=Path, help="The training script.")
    check.add_argument("flags", nargs=argparse.REMAINDER, help="The script's own flags.")

    arguments = parser.parse_args()
    with plain_errors():
        if arguments.command == "copy":
            copying.copy_script(arguments.name.removesuffix(".py"))
            return 0
        is_exact = check_resume.check_resume(arguments.script, arguments.flags, arguments.steps)
        return 0 if is_exact else 1


if __name__ == "__main__":
    raise SystemExit(main())
