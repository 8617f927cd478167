"""What `./run` asks uv to install. uv, pip and nvidia-smi are mocks, so nothing is downloaded."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="./run needs a POSIX system")

ROOT = Path(__file__).resolve().parents[1]
MOCK_PROGRAMS = {
    "uv": """
case "$*" in
  venv*)
    mkdir -p .venv/bin
    echo 'echo Python 3.14.0' >.venv/bin/python
    chmod +x .venv/bin/python ;;
  *--dry-run*) exit "${TORCH_INDEX_STATUS:-0}" ;;
esac
echo "$*" >>"$HOME/uv.log"
exit "${INSTALL_STATUS:-0}"
""",
    "python3": 'printf %s "$PIP_CONFIG_LISTING"',
    "nvidia-smi": 'exit "${NVIDIA_SMI_STATUS:-1}"',
    "refseg": "",
    "pytest": "",
}


@pytest.fixture
def run_script(tmp_path):
    """Runs `./run COMMAND` in a temporary checkout, and returns uv's command lines."""
    for name in "run", "pyproject.toml", ".python-version":
        shutil.copy(ROOT / name, tmp_path)
    (bin_directory := tmp_path / "bin").mkdir()
    for name, script in MOCK_PROGRAMS.items():
        (bin_directory / name).write_text(f"#!/bin/sh\n{script}")
        (bin_directory / name).chmod(0o755)

    def run_script(command, **environment):
        (log := tmp_path / "uv.log").write_text("")
        environment |= {"HOME": str(tmp_path), "PATH": f"{bin_directory}:{os.defpath}"}
        subprocess.run([tmp_path / "run", command], env=environment, check=True)
        return log.read_text().splitlines()

    return run_script


def test_dev_tools_are_installed_once_and_only_on_demand(run_script):
    create, install = run_script("refseg")
    assert "--python 3.14 " in create and "--editable . " in install
    assert run_script("refseg") == []
    project, scorer = run_script("pytest")
    assert "--editable .[dev]" in project and "--no-deps vos-benchmark" in scorer
    assert run_script("pytest") == run_script("refseg") == []


def test_changed_requirements_are_installed(run_script, tmp_path):
    run_script("refseg")
    (tmp_path / "pyproject.toml").write_text("[project]\n")
    [install] = run_script("refseg")
    assert install.startswith("pip install")


def test_failed_install_is_retried(run_script):
    run_script("refseg")
    with pytest.raises(subprocess.CalledProcessError):
        run_script("pytest", INSTALL_STATUS="1")
    assert len(run_script("pytest")) == 2


def test_environment_of_another_python_version_is_replaced(run_script, tmp_path):
    (python := tmp_path / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text("echo Python 3.15.1")
    python.chmod(0o755)
    assert "--clear" in run_script("refseg")[0]


@pytest.mark.parametrize(
    ("environment", "expected_options"),
    [
        ({}, "--torch-backend=cpu"),
        ({"NVIDIA_SMI_STATUS": "0"}, "--torch-backend=auto"),
        ({"TORCH_INDEX_STATUS": "2"}, ""),
        ({"UV_TORCH_BACKEND": "cu126"}, ""),
        ({"UV_DEFAULT_INDEX": "/uv", "PIP_CONFIG_LISTING": "global.index-url='/pip'"}, ""),
        (
            {"PIP_CONFIG_LISTING": "global.index-url='/file'\n:env:.index-url='/variable'"},
            "--index-url=/variable --index-strategy=unsafe-best-match",
        ),
        (
            {"PIP_CONFIG_LISTING": r"global.extra-index-url='\n/a\n/b'"},
            "--extra-index-url=/a --extra-index-url=/b --index-strategy=unsafe-best-match",
        ),
    ],
)
def test_index_selection(run_script, environment, expected_options):
    install = run_script("refseg", **environment)[-1]
    assert install.partition("--editable . pip")[2].strip() == expected_options


def test_index_in_uv_config_file_is_not_overridden(run_script, tmp_path):
    (config := tmp_path / ".config/uv/uv.toml").parent.mkdir(parents=True)
    config.write_text('[[index]]\nurl = "/mirror"\n')
    assert run_script("refseg")[-1].endswith("--editable . pip")
