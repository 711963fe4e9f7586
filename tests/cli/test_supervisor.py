import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs signals")]


@pytest.mark.parametrize(
    ("rank", "code", "message"),
    [
        ("exit 2", 2, ""),
        ("kill -KILL $$$$", 1, "rank 0 was ended by SIGKILL"),  # torchrun reads $$ as $
        ("kill -INT $PPID; exec sleep 2", 130, ""),
    ],
)
def test_the_ranks_end_becomes_tunes_exit_code(rank, code, message):
    command = [sys.executable, "-m", "lowprec.cli.supervisor", "--standalone", "--local-addr=127.0.0.1", "--no-python"]
    ended = subprocess.run([*command, "sh", "-c", rank], capture_output=True, text=True, timeout=120)
    assert ended.returncode == code and message in ended.stderr and "Traceback" not in ended.stderr
