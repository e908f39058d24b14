"""Shows a reply as it arrives: reasoning dimmed on stderr, the answer on stdout."""

from typing import TYPE_CHECKING

from ling_edge.cli.terminal.display import messages, printable, results

if TYPE_CHECKING:
    from ling_edge.chat.reply import ReplyStream


def show_reply(stream: "ReplyStream") -> bool:
    """Prints the reply, and returns whether it ran to its end. Ctrl-C stops it."""
    open_line = None  # the console whose last line has not been ended
    finished = True
    try:
        for kind, text in stream:
            console = messages if kind == "reasoning" else results
            if open_line not in (None, console):
                messages.out("\n")
            open_line = console
            text = printable(text)  # a pipe may end at a terminal too
            if console is messages:
                messages.out(text, style="dim", end="")
            else:
                print(text, end="", flush=True)  # Rich would turn tabs into spaces
    except KeyboardInterrupt:
        finished = False
    finally:
        if open_line:
            open_line.out()
    usage = stream.reply.usage
    speed = f" at {usage.decode_speed:,.1f} tokens/s" if usage.decode_steps else ""
    notes = [f"reply of {usage.new_tokens:,}{speed}"]
    if usage.prefill_seconds:
        notes.append(f"prompt of {usage.prompt_tokens - usage.cached_tokens:,} at {usage.prefill_speed:,.1f} tokens/s")
    if usage.finish != "stop":
        notes.append("cut off by --max-tokens or a full context" if finished else "stopped")
    messages.print(f"[{'; '.join(notes)}]", style="dim")
    return finished
