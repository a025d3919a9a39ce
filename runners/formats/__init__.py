"""Other projects' files: datasets, recordings, policies, ONNX models and video."""
