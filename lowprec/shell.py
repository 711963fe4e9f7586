"""Words of the commands that lowprec prints, as the user's shell needs them: a POSIX one, or cmd.exe on Windows."""

import re
import shlex
import subprocess
import sys

_PLAIN = re.compile(r"[\w@+=:,./\\-]+", re.ASCII)
_SPECIAL_IN_QUOTES, _SPECIAL = re.compile('[%!"]'), re.compile('[()%!^"<>&|]')


def quoted(word: str) -> str:
    """What the shell passes on as `word`."""
    if sys.platform != "win32":
        return shlex.quote(word)
    if _PLAIN.fullmatch(word):
        return word
    text = '"' + subprocess.list2cmdline([" " + word])[2:]  # the space makes it quote any word
    # cmd.exe expands variables even within quotes, so such a word has every special character escaped instead.
    return _SPECIAL.sub(r"^\g<0>", text) if _SPECIAL_IN_QUOTES.search(word) else text
