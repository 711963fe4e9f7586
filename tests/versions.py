"""python -m tests.versions [oldest] [newest]: run the recipes' tests at either end of what pyproject.toml allows.

Each end gets an environment in .cache, of several GB where PyPI's torch is a CUDA build. It needs uv.
"""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
BOUNDED = ("torch", "transformers", "omegaconf")
TOOLS = ("pytest", "hypothesis", "jsonschema", "openai", "peft", "starlette", "uvicorn")
TESTS = ("tests/recipes", "tests/config", "tests/training/test_loop.py", "tests/training/test_objectives.py")
SHOW = f"from importlib.metadata import version; print(*(name + ' ' + version(name) for name in {BOUNDED}), sep=', ')"


def requirements(end):
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    floor = re.compile(rf"^({'|'.join(BOUNDED)})>=([\d.]+).*")
    return [floor.sub(r"\1==\2", each) for each in wanted] if end == "oldest" else wanted


def passes(end):
    folder, uv = ROOT / ".cache" / f"versions-{end}", [sys.executable, "-m", "uv", "--quiet"]
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
    subprocess.run([*uv, "pip", "install", "--upgrade", "--python", python, *requirements(end), *TOOLS], check=True)
    subprocess.run([*uv, "pip", "install", "--no-deps", "--python", python, "--editable", ROOT], check=True)
    subprocess.run([python, "-c", SHOW], check=True)
    return subprocess.run([python, "-m", "pytest", "--quiet", "-m", "not slow", *TESTS], cwd=ROOT).returncode == 0


if __name__ == "__main__":
    ends = sys.argv[1:] or ["oldest", "newest"]
    if not set(ends) <= {"oldest", "newest"}:
        sys.exit(__doc__)
    failed = [end for end in ends if not passes(end)]
    sys.exit(f"Failed with the {' and the '.join(failed)} versions." if failed else 0)
