"""The same as ``mmcsseg train``."""

import sys

from mmcsseg_cli import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))
