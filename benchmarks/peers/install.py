"""Gives each peer a virtual environment with the versions in `requirements/<peer>.txt`."""

import subprocess
import sys
from pathlib import Path


def ensure_installed(peer: str, peers_dir: Path) -> Path:
    """Returns the peer's interpreter, installing first if its pins are new or have changed."""
    requirements = Path(__file__).with_name("requirements") / f"{peer}.txt"
    folder = peers_dir / peer
    python = folder / "bin" / "python"
    # Written last, so that an interrupted installation is finished by the next run.
    stamp = folder / "installed.txt"
    pins = requirements.read_text()
    if not (python.exists() and stamp.exists() and stamp.read_text() == pins):
        print(f"Installing {peer} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip_install = [str(python), "-m", "pip", "install", "--disable-pip-version-check"]
        subprocess.run([*pip_install, "-qr", str(requirements)], check=True, stdout=sys.stderr)
        stamp.write_text(pins)
    return python
