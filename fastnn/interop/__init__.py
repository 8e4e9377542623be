"""Nets to and from other libraries' formats."""

from fastnn.interop._keras import load_keras_xception
from fastnn.interop._onnx import export_onnx
from fastnn.interop._timm import load_timm_xception

__all__ = ["export_onnx", "load_keras_xception", "load_timm_xception"]
