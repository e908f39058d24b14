"""The command at a real model's pace, so that a test can press Ctrl-C in the middle of a reply."""

import time

from ling_edge.cli.main import main
from ling_edge.engine.sampling import Sampler

if __name__ == "__main__":
    draw = Sampler.draw
    Sampler.draw = lambda *arguments: time.sleep(0.02) or draw(*arguments)
    main()
