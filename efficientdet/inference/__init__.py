"""Using a trained model: prediction, tiling and export."""
