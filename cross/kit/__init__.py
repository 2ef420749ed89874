"""What the commands in cross/ are made of."""

import sys

if sys.version_info < (3, 11):  # noqa: UP036 - the message is for those who have an older one
    sys.exit("error: the commands in cross/ need Python 3.11 or later")
