"""Has vLLM's own code load each kind of export."""
