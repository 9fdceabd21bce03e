"""The command line: its subcommands, and the one line with which any failure is reported."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

from jaxplan.host import error_rate_command, solve_command

# What a shell reports for a program that the signal has killed.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command in float64 and returns its exit status."""
    parser = _Parser(prog="python -m jaxplan", description="Plan in finite MDPs.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    solve_command.register(commands)
    error_rate_command.register(commands)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that cannot show a label should not cost the user the results.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = parser.parse_args(argv)
        with jax.enable_x64(True):
            arguments.run(arguments)
    except _UsageError as error:
        return _fail(str(error), status=2)
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        return _fail("interrupted", status=_INTERRUPTED)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, RuntimeError) as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory; try fewer discounts or a smaller model")
    return 0


def _fail(message: str, status: int = 1) -> int:
    print("jaxplan: error:", *message.splitlines(), file=sys.stderr)
    return status
