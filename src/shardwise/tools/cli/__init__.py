"""The `shardwise` command. Results go to standard output, and progress to standard error."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator

import typer

from shardwise.base.errors import DeviceLost, Error
from shardwise.base.garbage import collecting_rarely
from shardwise.distributed.launch import is_first
from shardwise.tools.cli.chat import chat
from shardwise.tools.cli.check import check
from shardwise.tools.cli.doctor import doctor
from shardwise.tools.cli.export import export
from shardwise.tools.cli.generate import generate
from shardwise.tools.cli.manifest import manifest
from shardwise.tools.cli.plan import plan
from shardwise.tools.cli.profile import profile
from shardwise.tools.cli.serve import serve
from shardwise.tools.cli.train import train
from shardwise.tools.cli.verify import verify

app = typer.Typer(
    help="Run or train an unmodified PyTorch model on whatever devices you have.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, serve, train, export, plan, check, doctor, profile, verify, manifest):
    app.command()(command)


@collecting_rarely()
def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # A character that the terminal's encoding lacks is printed as an escape, as on standard error.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _quiet_unless_first():
            app(prog_name="shardwise")
    except Error as error:
        _report(error)
        sys.exit(1)


@contextlib.contextmanager
def _quiet_unless_first() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not is_first():
            nowhere = stack.enter_context(open(os.devnull, "w", errors="ignore"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
            stack.enter_context(contextlib.redirect_stderr(nowhere))
        yield


def _report(error: Error) -> None:
    """Of an error that all ranks have, each host's log gets one copy."""
    coordinator = sys.modules.get("shardwise.distributed.coordinator")
    is_common = coordinator and (coordinator.is_shared(error) or isinstance(error, DeviceLost))
    if not is_common or os.environ.get("LOCAL_RANK", "0") == "0":
        print("error:", *str(error).split(), file=sys.stderr, flush=True)
    if coordinator:
        coordinator.leave(str(error))
