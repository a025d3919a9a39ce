"""Python imports this as each child process of the tests starts.

A quarter of a short command's time would go into searching the objects of its imports for garbage,
both as they are made and at exit.
"""

import atexit
import gc

gc.set_threshold(1_000_000, 20, 20)
atexit.register(gc.freeze)
