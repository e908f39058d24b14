"""The command at a real model's pace, so that a test can press Ctrl-C in the middle of a reply."""

import signal
import time

from ling_edge.cli.main import main
from ling_edge.engine.decoder import Decoder

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it as ignored
    tokens = Decoder.tokens
    Decoder.tokens = lambda *arguments: (time.sleep(0.02) or step for step in tokens(*arguments))
    main()
