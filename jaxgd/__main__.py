import sys

from jaxgd.cli.main import main

sys.exit(main())
