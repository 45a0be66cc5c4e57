"""Where the tests find the checkout, and what scripts/ has built for them."""

import os
from pathlib import Path

import layoutc

ROOT = Path(__file__).resolve().parents[2]
INSTALLED = Path(layoutc.__file__).parent  # scripts/setup_python.sh links every part of the package into it
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
DEV_CACHE = Path(os.environ.get("LAYOUTC_DEV_CACHE") or _USER_CACHE / "layoutc-dev")
