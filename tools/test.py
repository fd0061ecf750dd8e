"""The same as ``mmcsseg test``."""

import sys

from mmcsseg_cli import main

if __name__ == '__main__':
    sys.exit(main(['test', *sys.argv[1:]]))
