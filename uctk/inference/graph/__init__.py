"""Changes to an ONNX graph that both export and the backends make."""
