"""Writing a trained model as ONNX or as a torch.export program, and verifying the result."""
