import sys

from torchrl_suf.cli import main

sys.exit(main())
