"""What a preset needs beside itself to take steps in a test: its models, its environment, and smaller sizes.

Each module here has `SETUPS`, which maps a preset's name to a function. That is given the policy's name and a folder
for files, and returns the keys to set. Any other preset is plain, and also runs in the tests that build trees by hand.
"""

import importlib
import pkgutil

from agentgym.plugins.catalogue import presets


def setups():
    found = {}
    for module in pkgutil.iter_modules(__path__):
        found |= importlib.import_module(f"{__name__}.{module.name}").SETUPS
    return found


def plain_presets():
    special = setups()
    return [name for name in presets() if name not in special]
