"""The IR of whole kernels, with its checker, printer, interpreter and C. It knows nothing of layouts."""
