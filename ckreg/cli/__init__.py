"""The `ckreg` command. Each subcommand has a module of its own."""

import contextlib
import io
import sys
import warnings
from collections.abc import Callable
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
from ckreg.cli._output import fitted

app = typer.Typer(
    help="Find every kernel instance that can run a matrix operation, and run the fastest.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "list": _list.list_instances,
    "plugins": _plugins.plugins,
    "resolve": _resolve.resolve,
    "run": _run.run,
    "profile": _profile.profile,
    "tune": _tune.tune,
    "compile": _compile.compile_instances,
    "check": _check.check_instances,
    "new-plugin": _new_plugin.new_plugin,
}
for name, command in _COMMANDS.items():
    # A summary that is given is wrapped, where one taken from the docstring would be cut short.
    app.command(name, short_help=(command.__doc__ or "").partition("\n")[0])(command)
app.add_typer(_store.app, name="store")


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
    warnings.formatwarning = lambda message, *_, **__: fitted(
        f"ckreg: warning: {message}\n", sys.stderr
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A line at a time, so that a full disk is reported here and not as Python exits.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="ckreg")
    except (Error, OSError) as error:
        _give_up_unwritten_output()
        sys.exit(fitted(f"ckreg: {error}", sys.stderr))
    except MemoryError:
        sys.exit("ckreg: the problem does not fit in the memory that is free")
