import sys

from jaxgd.cli.main import script

sys.exit(script())
