"""Runs what the exporter wrote, on onnxruntime. Start reading at decoder.py; docs/onnx.md gives the format."""
