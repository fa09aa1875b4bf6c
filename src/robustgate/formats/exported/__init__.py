"""Formats that hold a whole network: `torchscript`, `torch_export`, `torch_module`, `onnx`."""
