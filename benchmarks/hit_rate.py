"""The expert cache's hit rate beside LRU's, at flash's size, on synthetic routes. It needs no GPU.

    python -m benchmarks.hit_rate [--seeds 11 12] [--tokens 2048]

The policy was fitted on seeds 1 and 2. The cache starts cold, and the first 256 tokens are not counted.
"""

import argparse
from statistics import mean

from tools.cache_twin import hit_rate, lru_hit_rate
from tools.routes import draw_routes

LAYERS = 40
EXPERTS = 512
SKIP = 256
FRACTIONS = (0.005, 0.02, 0.04, 0.08, 0.125, 0.25, 0.4, 0.6, 0.8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12])
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()
    runs = [draw_routes(options.tokens, LAYERS, seed) for seed in options.seeds]
    print(f"{'cached':>7} {'ours':>7} {'LRU':>7} {'misses over LRU':>16}")
    for fraction in FRACTIONS:
        capacity = round(fraction * LAYERS * EXPERTS)
        ours = mean(hit_rate(routes, EXPERTS, capacity, SKIP) for routes in runs)
        lru = mean(lru_hit_rate(routes, EXPERTS, capacity, SKIP) for routes in runs)
        print(f"{fraction:7.1%} {ours:7.1%} {lru:7.1%} {(1 - ours) / (1 - lru):16.2f}", flush=True)


if __name__ == "__main__":
    main()
