"""What this machine offers: its devices, cores and network."""
