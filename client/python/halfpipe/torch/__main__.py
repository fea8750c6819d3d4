"""`python -m halfpipe.torch` is `halfpipe-convert`."""

import sys

from halfpipe.torch.cli import main

sys.exit(main())
