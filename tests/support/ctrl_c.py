"""Ctrl-C at each place where Python can deliver it, in turn: a function's start, after a call, and at a loop's end."""

import dis
import functools
import sys

_CHECKS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX", "JUMP_BACKWARD"}


@functools.cache
def _checking_offsets(code):
    return {each.offset for each in dis.get_instructions(code) if each.opname in _CHECKS}


def interrupted(work, tried):
    """Stops `work` at its first place that is not in `tried`, and adds that. Returns it, or None if there was none."""
    places = []

    def reach(frame):
        if (place := (frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)) not in tried:
            tried.add(place)
            places.append(place)
            raise KeyboardInterrupt  # which also ends the tracing

    def enter(frame, *_):
        offsets = _checking_offsets(frame.f_code)
        due = False

        def step(frame, event, _):
            nonlocal due
            if due and event == "opcode":
                reach(frame)
            due = event == "opcode" and frame.f_lasti in offsets
            return step

        reach(frame)
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = step, False, True  # 3.13 needs this order
        return step

    before = sys.gettrace()
    try:
        sys.settrace(enter)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
    return places[0] if places else None
