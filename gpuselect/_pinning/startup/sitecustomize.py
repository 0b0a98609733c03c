"""Python runs this as it starts, in a job that has a budget.

Every Python that the job starts reads this file, so it keeps to the syntax that Python 2 knows.
"""

import os
import sys

if __name__ == "sitecustomize":
    try:
        if sys.hexversion >= 0x03060000:
            __import__("_gpuselect_torch").watch_for_torch()
    finally:
        # Python runs only the first module of this name, and the system or the user may have one.
        folder = os.path.dirname(os.path.abspath(__file__))
        sys.path[:] = [each for each in sys.path if each != folder]
        this_module = sys.modules.pop("sitecustomize")
        try:
            __import__("sitecustomize")
        except ImportError as error:
            if str(error).replace("'", "") != "No module named sitecustomize":
                raise
        finally:
            # The import that is running this file fails unless it finds a module of that name.
            sys.modules.setdefault("sitecustomize", this_module)
