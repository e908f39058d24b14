"""Start-up: devices, hardware, the self-check and speed measurement."""
