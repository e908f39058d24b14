"""What the benchmarks share: llama.cpp as the peer, model files, a server, and the trained stand-in."""
