"""How ranks talk to each other and to their entrypoint, without using the device."""
