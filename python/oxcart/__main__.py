import sys

from oxcart._cli import main

sys.exit(main())
