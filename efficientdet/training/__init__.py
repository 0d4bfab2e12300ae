"""Training. Start at `Trainer`, in trainer.py."""
