"""The CPU kernels against their twins, as a program: its processor and threads are chosen before it starts."""

import torch

from ling_edge.format.schemes import DENSE_SCHEMES, INT5, INT6, INT8, ROTATED, SHIFTED, TRELLISES
from ling_edge.kernels.cpu.backend import CpuBackend
from ling_edge.kernels.cpu.codegen.isa import ISA
from ling_edge.kernels.cpu.execution.scheduler import THREADS
from tests.kernels import test_cpu_kernels, test_kernels, test_shortlist

if __name__ == "__main__":
    torch.manual_seed(0)
    backend = CpuBackend()
    for scheme in DENSE_SCHEMES:
        test_kernels.test_linear_with_norm_and_extra_rows(backend, scheme, 143)
    for scheme in DENSE_SCHEMES[:3]:
        test_kernels.test_every_code_decodes_in_every_place_of_a_word(backend, scheme, 9)
    for extreme in (False, True):
        test_kernels.test_rotated_experts_with_every_grid_and_the_largest_sums(backend, 9, extreme)
    for scheme in (INT8, ROTATED, INT6):
        test_cpu_kernels.test_outliers_add_little_to_the_error_of_the_weights(scheme, 300)
    for scheme in (INT5, INT6):
        test_kernels.test_planes_with_every_code_and_the_largest_sums(backend, scheme, 9)
    # At a rate in odd quarters, windows start at every bit of a word.
    test_kernels.test_trellis_experts_of_every_rate(backend, TRELLISES[2.75], 23)
    for scheme in (INT6, TRELLISES[2.75]):
        test_cpu_kernels.test_other_tokens_and_their_outliers_change_no_bit(scheme)
    test_kernels.test_feed_forward(backend, 7, SHIFTED, INT8)
    test_kernels.test_route(backend, 35, 128, -2.0)
    test_kernels.test_kda(backend, 33)
    test_kernels.test_kda_step_advances_only_the_slots_whose_runs_say_so(backend, "a draft between steps")
    for case in ((3, (62,), 2), (2, (330, 7), 20), (70, (100,), 3)):
        test_kernels.test_attend(backend, *case)
    for scheme in (INT8, INT6):
        test_shortlist.test_whatever_can_be_drawn_is_scored_exactly(scheme, 6, 0.5, 2)
    print(ISA.name, THREADS)
