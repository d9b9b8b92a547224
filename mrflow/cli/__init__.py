"""The entry point of the `mrflow` command. Slow imports are deferred until a subcommand runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from gc import set_threshold
from importlib import import_module

from mrflow.cli.commands import SUBCOMMANDS, build_main_parser
from mrflow.cli.formatting import format_traceback, print_error
from mrflow.cluster import prestart_default_backend
from mrflow.errors import MrflowError


def _open_closed_streams() -> None:
    """Redirect a closed stdout or stderr to the null device, so that no other file gets its descriptor."""
    for descriptor, name in enumerate(["stdout", "stderr"], 1):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, open(descriptor, "w"))  # noqa: SIM115


def main(arguments: Sequence[str] | None = None) -> int:
    is_standalone_process = arguments is None
    _open_closed_streams()
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    subcommand = SUBCOMMANDS[build_main_parser().parse_args(arguments[:1] or ["--help"]).subcommand]
    subcommand_arguments = arguments[1:]
    if subcommand_arguments in (["-h"], ["--help"]):
        subcommand.build_parser().print_help()
        return 0
    if subcommand.requires_task and not subcommand_arguments:
        subcommand.build_parser().print_help()
        return 2
    sys.path.insert(0, os.getcwd())
    set_threshold(50_000)  # With the default threshold, garbage collection takes a sixth of the import time.
    has_scheduler_flag = any(argument.startswith("--mrflow-scheduler") for argument in subcommand_arguments)
    try:
        if is_standalone_process and subcommand.name == "run" and not has_scheduler_flag:
            prestart_default_backend()
        from mrflow.cli.arguments import parse_command_line  # Deferred to save start-up time: it imports Luigi.

        with parse_command_line(subcommand, subcommand_arguments) as (task, options):
            module = import_module(f"mrflow.cli.commands.{subcommand.name}")
            exit_status = int(module.run_command(task, options))
            sys.stdout.flush()
            return exit_status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (MrflowError, OSError) as error:
        print_error(str(error))
        return 1
    except KeyboardInterrupt:
        print_error("Interrupted. To resume, run the same command.")
        return 130
    except Exception as error:
        print_error(format_traceback(error))
        return 1
