from specserve.triton.relay import TritonPythonModel

__all__ = ["TritonPythonModel"]
