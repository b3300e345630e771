"""The parts of scripts/accept."""
