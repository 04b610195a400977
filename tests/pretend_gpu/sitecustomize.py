"""Python imports this file as it starts, so every process with this folder on its PYTHONPATH gets the pretend GPU."""

import pretend_gpu

pretend_gpu.install()
