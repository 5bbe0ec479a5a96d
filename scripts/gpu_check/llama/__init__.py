"""llama.cpp as the peer: its trimmed source, its build, and a driver that times it."""
