import sys

from gpuselect._cli.main import main

sys.exit(main())
