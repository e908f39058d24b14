"""What the commands show on a terminal, and the conversation that `chat` holds there."""
