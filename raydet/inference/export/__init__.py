"""A trained model as an ONNX or TorchScript file."""
