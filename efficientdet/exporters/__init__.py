"""Writing a trained model as ONNX, TFLite or a torch.export program, and checking the result."""
