"""Only other compiled modules use this one, through gemm.pxd."""
