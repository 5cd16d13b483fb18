from specserve.triton.engine_model import TritonPythonModel

__all__ = ["TritonPythonModel"]
