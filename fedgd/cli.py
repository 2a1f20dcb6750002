"""The `fedgd` command. Each module of fedgd.commands is one verb."""

import gc
import io
import pkgutil
import sys
from importlib import import_module

import typer

import fedgd
from fedgd import commands
from fedgd.errors import FedgdError

FIRST = ("run", "plan", "sweep", "list")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"fedgd {version('fedgd')}")
        raise typer.Exit


def _options(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, help="Show the version and exit."
    ),
) -> None:
    pass


def build() -> typer.Typer:
    app = typer.Typer(
        help=fedgd.__doc__, no_args_is_help=True, add_completion=False,
        pretty_exceptions_enable=False, rich_markup_mode=None,
    )  # fmt: skip
    app.callback()(_options)
    verbs = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for verb in sorted(verbs, key=lambda verb: (*FIRST, verb).index(verb)):
        command = import_module(f"fedgd.commands.{verb}").command
        app.command(verb, short_help=command.__doc__.partition("\n")[0])(command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # ε and ‖g‖ are in no legacy code page
    # Imports make a million objects that stay, and each collection would walk them all again.
    gc.set_threshold(100_000)
    try:
        build()(prog_name="fedgd")
    except (FedgdError, OSError, MemoryError) as error:
        print(f"fedgd: {error or 'out of memory'}", file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, FedgdError) else 1)
    finally:
        # Spares the exit a last walk over torch's objects, up to a second. Triton, which comes
        # with torch for CUDA, would report its own as leaks.
        if "triton" not in sys.modules:
            gc.freeze()
