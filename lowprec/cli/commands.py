"""Parse the command line, call the command, and turn its failure into a message and an exit code."""

import argparse
import errno
import gc
import io
import os
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

import lowprec
from lowprec.cli import catalog, launch, preflight
from lowprec.cli.compare import compare_runs
from lowprec.cli.keys import list_keys
from lowprec.cli.multirun import multirun
from lowprec.cli.runner import load_recipe, prepare
from lowprec.cli.streams import discard, plain_log
from lowprec.config.redact import redact
from lowprec.errors import ConfigError, RunError, is_out_of_memory
from lowprec.notices import is_main_process

_HELP = ("-h", "--help")
_RANK_PATIENCE = 20  # seconds


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="tune", description="Fine-tune, quantize and run language models in 16 bits and below.")
    parser.add_argument("--version", action="version", version=f"lowprec {lowprec.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, usage: str | None = None) -> _Parser:
        return commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)

    run = command("run", "Run a recipe.", "tune run [torchrun options] RECIPE [--config X] [key=value ...]")
    run.add_argument("recipe", metavar="RECIPE", help=f"{', '.join(catalog.RECIPES)}, or your own recipe's file")
    run.add_argument("--config", metavar="X", help="a built-in name or a YAML file (default: the recipe's own)")
    run.epilog = "`tune run RECIPE --help` lists that recipe's keys."
    run.add_argument("--multirun", action="store_true", help="run each combination of key=a,b,c, and compare them")
    compare = command("compare", "Compare runs: their settings, their scores, and a paired test.")
    compare.add_argument(
        "runs", metavar="RUN", nargs="+", help="an output folder; the others are tested against the first"
    )
    compare.add_argument(
        "--rows", type=int, default=10, metavar="N", help="how many differing rows to show (default: 10)"
    )
    command("ls", "List the built-in recipes and configs.")
    copy = command("cp", "Copy a built-in recipe or config, to edit it.")
    copy.add_argument("name", metavar="NAME")
    copy.add_argument("file", metavar="FILE")
    copy.add_argument("-f", "--force", action="store_true", help="replace FILE if it exists")
    copy.add_argument("-n", "--no-clobber", action="store_true", help="do nothing if FILE exists")
    copy.add_argument("--make-parents", action="store_true", help="create FILE's folder")
    command("cat", "Print a config or a recipe.").add_argument("name", metavar="X")
    validate = command("validate", "Run every check that needs no weights, and estimate the peak memory.")
    validate.add_argument("config", metavar="X", help="a built-in name or a YAML file")
    preview = command("preview", "Show examples as the model sees them, with the trained tokens marked.")
    preview.add_argument("--config", metavar="X", help="a built-in name or a YAML file (default: full)")
    preview.add_argument("--json", action="store_true", help="print every example's input_ids and labels")
    preview.add_argument("-n", "--count", type=int, help="how many examples (default: 3, or all with --json)")
    for takes_overrides in (run, validate, preview):
        takes_overrides.add_argument(
            "overrides",
            nargs="*",
            default=[],
            metavar="key=value",
            help="as in optimizer.lr=1e-5; ~key restores a default",
        )
    download = command("download", "Fetch a model from the Hugging Face hub.")
    download.add_argument("repo", metavar="REPO", help="OWNER/REPO, or OWNER/REPO:Q4_K_M for one GGUF")
    download.add_argument("--revision", metavar="R", help="a branch, a tag or a commit (default: main)")
    download.add_argument("--output-dir", metavar="DIR", help="default: the hub's cache, where model=REPO finds it")
    download.add_argument("--ignore-patterns", metavar="P", help="comma-separated (default: other copies of weights)")
    download.add_argument("--hf-token", metavar="T", help="default: HF_TOKEN, or the saved login")
    doctor = command("doctor", "Show the devices, their dtypes and the kernels in use.")
    doctor.add_argument(
        "--check",
        nargs="?",
        const="auto",
        metavar="DEVICE",
        help="also compare each kernel, a training step and decoding with the CPU's results (default: auto)",
    )
    return parser, dict(commands.choices)


def _parse(parser: _Parser, words: list[str]) -> argparse.Namespace:
    args, unknown = parser.parse_known_intermixed_args(words)
    if unknown:
        option = unknown[0].partition("=")[0]  # its value may be a token
        hint = " Config keys take no dashes: write key=value" if "overrides" in args else ""
        hint = " Name the config without it" if option == "--config" else hint
        parser.error(f"Unknown argument {option}.{hint}".removesuffix("."))
    return args


def _help(parser: _Parser, words: list[str]) -> None:
    try:
        args = _parse(parser, words)
    except ConfigError:  # they name no recipe
        parser.print_help()
        return
    parser.epilog = None
    parser.print_help()
    list_keys(args.recipe, args.config)


def _run(parser: _Parser, words: list[str]) -> None:
    options: list[str] = []
    if words and words[0].startswith("-") and words[0].partition("=")[0] not in (*_HELP, "--config", "--multirun"):
        options, words = launch.split_options(words)
    if any(word in _HELP for word in words):
        _help(parser, [word for word in words if word not in _HELP])
        return
    args = _parse(parser, words)
    if args.multirun:
        if options:
            raise ConfigError("--multirun runs in one process. Leave out torchrun's options.")
        multirun(args.recipe, args.config, args.overrides)
        return
    job = prepare(args.recipe, args.config, args.overrides)
    if options:
        with launch.expecting_ranks(options):
            job.check()  # here, so that a mistake is reported once and not by every rank
        launch.hand_over(options, words)
    try:
        job.run()
    except BrokenPipeError:
        if job.name == "generate" and job.cfg.output_dir is None:  # stdout was its only result
            raise
        discard(sys.stdout)
        raise RunError("The program that read stdout has closed it, so the run stopped before its end.") from None


def _import_quickly(words: list[str]) -> None:
    """Searching torch's objects for garbage takes a tenth of the start-up. Only our own process may exempt them."""
    if words[:1] == ["run"] and words[1:2] and words[1] in catalog.RECIPES and not set(_HELP).intersection(words):
        gc.disable()
        load_recipe(words[1])
        gc.freeze()
        gc.enable()


def _dispatch(argv: list[str]) -> None:
    parser, commands = _parsers()
    command = argv[0] if argv else None
    if command not in commands:
        parser.parse_args(argv[:1])  # --help, --version or a mistake
        parser.print_help()
        return
    if command == "run":
        _run(commands[command], argv[1:])
        return
    args = _parse(commands[command], argv[1:])
    if command == "ls":
        catalog.list_builtins()
    elif command == "compare":
        compare_runs(args.runs, args.rows)
    elif command == "cat":
        catalog.cat(args.name)
    elif command == "cp":
        catalog.copy(args.name, args.file, force=args.force, no_clobber=args.no_clobber, make_parents=args.make_parents)
    elif command == "validate":
        preflight.validate(prepare(None, args.config, args.overrides), args.config)
    elif command == "preview":
        job = prepare(None, args.config or "full", args.overrides, otherwise="finetune")
        preflight.preview(job, args.count, args.json)
    elif command == "download":
        from lowprec.cli.download import download
        from lowprec.paths import at_revision

        download(at_revision(args.repo, args.revision), args.output_dir, args.ignore_patterns, args.hf_token)
    else:
        from lowprec.cli.doctor import doctor

        device = None if args.check is None else lowprec.get_device(args.check)
        doctor()
        if device:
            from lowprec.cli.device_check import check_device

            check_device(device)


def _fail(code: int, message: str, on_every_rank: bool = False) -> int:
    if not is_main_process():
        if code == 2 or on_every_rank:
            if "TORCHELASTIC_RUN_ID" not in os.environ:
                return code
            # Rank 0 usually meets the same mistake, and torchrun then ends this rank. Exiting first would end
            # rank 0 before it had spoken. A mistake that is this rank's alone is printed after the wait.
            time.sleep(_RANK_PATIENCE)
        message = f"rank {os.environ['RANK']}: {message}"
    print(f"tune: error: {redact(message)}", file=sys.stderr)
    return code


def _describe(error: OSError) -> str:
    cause = error.strerror or " ".join(str(error).split())
    place = f": {error.filename}" if error.filename else ""
    remedy = " Free some disk space, then run it again." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    return f"{cause.removesuffix('.')}{place}.{remedy}"


@plain_log()
def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code: 0, 2 for a mistake in the input, 1 for a failure during the run, 130 for an interrupt."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result must not be lost to a terminal that is not UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if argv is None:
            _import_quickly(sys.argv[1:])
        _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except SystemExit as stop:  # --help and --version
        if not isinstance(stop.code, int):
            raise
        return stop.code
    except ConfigError as error:
        return _fail(2, str(error))
    except RunError as error:
        return _fail(1, str(error), getattr(error, "on_every_rank", False))
    except BrokenPipeError:  # as in `tune preview --json | head`
        discard(sys.stdout)
        return 0
    except OSError as error:
        return _fail(1, _describe(error))
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _fail(1, "Out of memory. Use shorter examples or a smaller model; `tune validate` estimates the need.")
    except KeyboardInterrupt:
        if is_main_process():
            print("Interrupted.", file=sys.stderr)
        return 130
    return 0
