"""The command on a slow terminal, so that a test can press Ctrl-C in the middle of a reply."""

import io
import signal
import sys
import time

from ling_edge.cli.main import main


class SlowOutput(io.TextIOWrapper):
    def flush(self):
        super().flush()
        time.sleep(0.02)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it as ignored
    sys.stdout = SlowOutput(sys.stdout.buffer, encoding="utf-8", line_buffering=True)
    main()
