import sys

from selfcond.cli import main

sys.exit(main())
