"""Count how many of torchtune's own configs translate, unchanged.

    pip download --no-deps torchtune==0.6.1 -d /tmp/wheels
    python benchmarks/torchtune_configs.py /tmp/wheels/torchtune-0.6.1-py3-none-any.whl

A config translates when it gives a valid typed config of ours. No model is fetched and nothing is trained.
"""

import argparse
import ast
import contextlib
import io
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from lowprec import ConfigError
from lowprec.cli.runner import prepare


def registered(wheel: zipfile.ZipFile) -> Iterator[tuple[str, str]]:
    """Each recipe's name with each of its config files, read from the registry without running it."""
    for node in ast.walk(ast.parse(wheel.read("torchtune/_recipe_registry.py"))):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Recipe":
            recipe = {keyword.arg: keyword.value for keyword in node.keywords}
            for config in recipe["configs"].elts:
                file = next(keyword.value.value for keyword in config.keywords if keyword.arg == "file_path")
                yield recipe["name"].value, f"recipes/configs/{file}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel", type=Path)
    outcomes: Counter[str] = Counter()
    with zipfile.ZipFile(parser.parse_args().wheel) as wheel, tempfile.TemporaryDirectory() as folder:
        for recipe, file in registered(wheel):
            if file not in wheel.namelist():
                outcomes["registered, but not in the wheel"] += 1
                continue
            try:
                with contextlib.redirect_stderr(io.StringIO()):
                    prepare(recipe, wheel.extract(file, folder), [])
                outcomes["translate"] += 1
            except ConfigError as error:
                reasons = [line.split()[0].partition("=")[0] for line in str(error).splitlines()[1:]]
                outcomes[f"refused: {reasons[0]}" if reasons else f"refused: {str(error).partition('.')[0]}"] += 1
    for outcome, count in outcomes.most_common():
        print(f"{count:4} {outcome}")
    print(f"{outcomes.total():4} in all")


if __name__ == "__main__":
    main()
