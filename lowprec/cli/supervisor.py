"""torchrun, ending with `tune`'s exit codes and without its own traceback, which would bury the ranks' message."""

import sys

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import parse_args, run


def supervise(words: list[str]) -> int:
    try:
        run(parse_args(words))
    except (SignalException, KeyboardInterrupt):
        return 130
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:  # it had no chance to say so itself
            print(f"tune: error: rank {rank} was ended by {failure.signal_name()}.", file=sys.stderr)
        codes = {each.exitcode for each in error.failures.values()}
        return next((code for code in (2, 130) if code in codes), 1)
    return 0


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
