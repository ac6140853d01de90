"""The command line. Commands import the heavy libraries only once they run, so that --help is instant."""

import sys
from importlib import import_module
from typing import Any

import click

from rotbench import __version__
from rotbench.cli.supervisor import supervised
from rotbench.errors import InputError, shorten_path, unknown
from rotbench.output.encoding import tolerate_any_encoding

# Each command is defined as `command` in the module rotbench.cli.<name>.
COMMANDS = ("report", "verify", "speed", "gate", "train", "yolo", "curves", "fit", "score", "list", "show")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS]  # `list` cannot be used, because importing rotbench.cli.list shadows it

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            raise unknown("command", cmd_name, COMMANDS)
        return import_module(f"rotbench.cli.{cmd_name}").command

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the program under a supervising process, unless another program passes the arguments."""
        if args or "args" in kwargs:
            return self.main(*args, **kwargs)
        with supervised():
            return self.main(**kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        """Run a command. A SystemExit comes from the user's code, and must not count as success."""
        try:
            return super().invoke(ctx)
        except SystemExit as error:
            if not isinstance(error.__context__, BrokenPipeError):
                click.echo(
                    f"Error: sys.exit({error.code!r}) was called before the run had finished", err=True
                )
            return 1

    def main(self, *args: Any, **kwargs: Any) -> Any:
        """Run the program, and print errors on one line without the usage text that click would add."""
        kwargs["standalone_mode"] = False
        tolerate_any_encoding()
        try:
            sys.exit(super().main(*args, **kwargs))
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
        except click.ClickException as error:
            click.echo(f"Error: {error.format_message()}", err=True)
        except InputError as error:
            click.echo(f"Error: {error}", err=True)
        except OSError as error:
            if error.filename is None:
                raise
            click.echo(f"Error: {shorten_path(error.filename)}: {error.strerror}", err=True)
        except click.Abort:
            sys.exit(130)
        sys.exit(2)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
    epilog="\b\nExamples:\n  rotbench list\n  rotbench verify --loss my_losses.py:my_loss",
)
@click.version_option(__version__, prog_name="rotbench")
def main() -> None:
    """Check, time and compare losses for rotated boxes.

    Run `rotbench COMMAND --help` to see a command's options and an example. The exit status is 0 for success,
    1 if a check fails, and 2 for invalid input.
    """
