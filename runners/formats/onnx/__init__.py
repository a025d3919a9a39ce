"""Turns a policy into an ONNX model, and checks the model against it."""
