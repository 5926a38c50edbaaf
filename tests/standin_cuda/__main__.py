"""``python -m tests.standin_cuda MODULE [ARGUMENTS]`` is ``python -m MODULE [ARGUMENTS]`` with the stand-in."""

import runpy
import sys

from tests.standin_cuda import install

if len(sys.argv) < 2:
    sys.exit(__doc__)
install()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
