import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import FIGURES, ROOT, command, sql


@pytest.mark.slow
def test_the_wheel_holds_everything_and_runs_outside_the_checkout(finished, prefect_env, tmp_path):
    junk = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "calibrant-store")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=junk)
    package = shutil.copytree(source / "src/calibrant", tmp_path / "expected/calibrant")
    expected = {path.relative_to(package.parent).as_posix() for path in package.rglob("*") if path.is_file()}
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(tmp_path / "site")

    env = prefect_env | {"PYTHONPATH": str(tmp_path / "site"), "PYTHONDONTWRITEBYTECODE": ""}
    command("run", finished.suite, env=env, cwd=tmp_path)
    assert sql(tmp_path / "calibrant-store", FIGURES) == finished.figures
    assert list((tmp_path / "site/calibrant/flows").glob("__pycache__/benchmark.*"))
