"""Speech and sound encoders, and transcribers."""
