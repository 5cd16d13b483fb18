from specserve.triton.spec_decode import TritonPythonModel

__all__ = ["TritonPythonModel"]
