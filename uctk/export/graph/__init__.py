"""From one pass of any network, as ONNX, to the graph of a model file. Nothing here needs torch."""
