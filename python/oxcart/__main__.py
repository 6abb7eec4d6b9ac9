import sys

from oxcart.cli import main

sys.exit(main())
