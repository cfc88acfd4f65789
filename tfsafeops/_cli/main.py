"""The parser. Each command is imported once it is chosen, since some must precede TensorFlow."""

import argparse
import contextlib
import io
import math
import sys
from typing import Iterator, List, Optional

import tfsafeops
from tfsafeops._cli import run
from tfsafeops._cli.loading import load_tensorflow_quietly
from tfsafeops.errors import Error


def main(argv: Optional[List[str]] = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    # All that follows `run` is the program's own, and argparse would read or drop some of it.
    if argv[:1] == ["run"] and argv[1:2] not in (["-h"], ["--help"]):
        return run.main(argv[1:])

    options = _parser().parse_args(argv)
    try:
        with _escaping_output():
            return options.start(options)
    except Error as error:
        print(f"tfsafeops {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


@contextlib.contextmanager
def _escaping_output() -> Iterator[None]:
    """For terminals that lack a character. Python 3.6 has no `reconfigure`."""
    with contextlib.ExitStack() as scopes:
        if isinstance(sys.stdout, io.TextIOWrapper):
            escaping = io.TextIOWrapper(
                sys.stdout.buffer, sys.stdout.encoding, "backslashreplace", line_buffering=True
            )
            scopes.callback(escaping.detach)  # or it would close the buffer
            scopes.enter_context(contextlib.redirect_stdout(escaping))
        yield


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tfsafeops", description=tfsafeops.__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {tfsafeops.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands.required = True  # Python 3.6 has no such argument

    def command(name: str, summary: str, usage: Optional[str] = None) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, usage=usage)

    demo = command("demo", "train a character model and rank passages by gradient norm")
    demo.add_argument("--text", metavar="FILE", help="the text (default: Python's help topics)")
    demo.add_argument(
        "--seconds", type=_duration, default=20.0, help="how long to train (default: 20)"
    )
    demo.set_defaults(start=_demo)

    runner = command(
        "run",
        "run an unmodified program with safe gradients, loops and sessions",
        usage="%(prog)s [--check-numerics] [--fast-rnn] (SCRIPT | -m MODULE) [ARGS ...]",
    )

    for flag, summary in run.FLAGS.items():
        runner.add_argument(flag, action="store_true", help=summary)

    audit = command("audit", "find the hazards in a saved graph, without running it")
    audit.add_argument("path", metavar="PATH", help="a .meta, .pb or .pbtxt file, or a SavedModel")
    audit.add_argument("--json", action="store_true", help="print the findings as JSON")
    audit.add_argument(
        "--any-size", action="store_true", help="also report what only a larger model would trigger"
    )
    audit.set_defaults(start=_audit)

    command("doctor", "check TensorFlow's installation and GPU").set_defaults(start=_doctor)
    return parser


def _duration(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs a positive number, not {text!r}")


def _demo(options: argparse.Namespace) -> int:
    from tfsafeops._cli.corpus import load_corpus

    corpus = load_corpus(options.text)  # first, so that a bad file is reported at once
    load_tensorflow_quietly()
    from tfsafeops._cli import demo

    return demo.main(corpus, options.seconds)


def _audit(options: argparse.Namespace) -> int:
    load_tensorflow_quietly()
    from tfsafeops._cli import audit

    return audit.main(options.path, options.json, options.any_size)


def _doctor(options: argparse.Namespace) -> int:
    from tfsafeops._cli import doctor

    return doctor.main()
