"""The update: AdamW, Muon and gradient clipping."""
