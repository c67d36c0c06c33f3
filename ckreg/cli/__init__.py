"""The `ckreg` command. Each subcommand has a module of its own."""

import contextlib
import io
import sys
import warnings
from typing import Annotated

import typer

from ckreg import __version__
from ckreg._errors import Error
from ckreg.cli import (
    _check,
    _compile,
    _list,
    _new_plugin,
    _plugins,
    _profile,
    _resolve,
    _run,
    _store,
    _tune,
)

app = typer.Typer(
    help="Find every kernel instance that can run a matrix operation, and run the fastest.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("list")(_list.list_instances)
app.command("plugins")(_plugins.plugins)
app.command("resolve")(_resolve.resolve)
app.command("run")(_run.run)
app.command("profile")(_profile.profile)
app.command("tune")(_tune.tune)
app.add_typer(_store.app, name="store")
app.command("compile")(_compile.compile_instances)
app.command("check")(_check.check_instances)
app.command("new-plugin")(_new_plugin.new_plugin)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ckreg {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _give_up_unwritten_output() -> None:
    """Or Python would try again as it exits, and report the same failure a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        with contextlib.suppress(OSError):
            sys.stdout.close()


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"ckreg: warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A line at a time, so that a full disk is reported here and not as Python exits.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="ckreg")
    except (Error, OSError) as error:
        _give_up_unwritten_output()
        sys.exit(f"ckreg: {error}")
    except MemoryError:
        sys.exit("ckreg: the problem does not fit in the memory that is free")
