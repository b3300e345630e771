"""The update: AdamW and gradient clipping."""
