import sys

from oxcart._cli.main import main

sys.exit(main())
